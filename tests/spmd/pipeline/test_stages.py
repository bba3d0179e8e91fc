"""Each stage gets its own part of a program, with sends and receives at the boundaries."""

from small_programs import calls, data_parallel, micro_batched, mlp, program_of

from oarlock.graph.analysis.layers import Layers
from oarlock.spmd.pipeline.stages import Chunks, stage_of_program
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import UseDefGraph


def test_activations_go_forward_and_gradients_and_the_loss_come_back():
    use_def = UseDefGraph(program := micro_batched(program_of(mlp(4, 6, 8)), 7))
    sharding = ProgramSharding((1,), [data_parallel(use_def, 1)], 1)
    owners = {"0.weight": 0, "2.weight": 1}
    chunks = Chunks.of(program, Layers.of(program, ()), 2, owners)
    first, second = (
        stage_of_program(use_def, sharding, chunks, owners, x)[0].program for x in (0, 1)
    )
    watched = "mm", "send", "recv", "pause"
    assert calls(program, *watched) == "mm mm mm mm mm"
    assert calls(first, *watched) == "pause mm send pause recv mm pause recv"
    assert calls(second, *watched) == "pause recv mm send pause mm mm send pause"
    assert ([*first.outputs.gradients], [*second.outputs.gradients]) == (["0.weight"], ["2.weight"])


def test_a_split_backward_sends_its_gradient_on_before_it_computes_those_of_the_weights():
    use_def = UseDefGraph(program := micro_batched(program_of(mlp(4, 6, 8, 5)), 7))
    sharding = ProgramSharding((1,), [data_parallel(use_def, 1)], 1)
    owners = {"0.weight": 0, "2.weight": 1, "4.weight": 1}
    chunks = Chunks.of(program, Layers.of(program, ()), 2, owners, splits_backward=True)
    second = stage_of_program(use_def, sharding, chunks, owners, 1)[0].program
    sections = calls(second, "mm", "send", "pause").split("pause")
    assert [*map(str.strip, sections)] == ["", "mm mm send", "mm mm send", "mm mm", ""]
