"""One program and its `ProgramSharding` in, one program for each rank out."""
