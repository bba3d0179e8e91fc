"""This package turns the program of a whole step into one program for each rank.

`placement` says how a value can be laid out over a mesh, and `rules` how each operator can run on
such values. The planner chooses among those strategies and hands over a `ProgramSharding`.
`pipeline` then splits the step into micro-batches and stages, `partition` writes one rank's
program, and `passes` make that faster.
"""
