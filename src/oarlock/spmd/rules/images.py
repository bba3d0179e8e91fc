"""These are the rules of pooling, padding and resampling, which treat each image separately."""

from oarlock.spmd.rules.rule import Op, ShardingRule, aten, rule


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


def _along_last_dims(count: int, names: str) -> None:
    @rule(*aten(names))
    def _(op: Op) -> ShardingRule:
        labels = op.labels(whole=range(-count, 0))
        sized = "input_size" if "input_size" in op.arguments else None
        return ShardingRule(dict.fromkeys(op.names, labels), [labels, labels], sized=sized)


_along_last_dims(1, _with_backward("""
    reflection_pad1d replication_pad1d upsample_nearest1d _upsample_nearest_exact1d
    upsample_linear1d
"""))  # fmt: skip
_along_last_dims(2, _with_backward("""
    max_pool2d_with_indices avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d
    reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa
"""))  # fmt: skip
_along_last_dims(3, _with_backward("""
    max_pool3d_with_indices avg_pool3d adaptive_max_pool3d _adaptive_avg_pool3d
    reflection_pad3d replication_pad3d upsample_nearest3d _upsample_nearest_exact3d
    upsample_trilinear3d
"""))  # fmt: skip
_along_last_dims(2, "max_unpool2d")
_along_last_dims(3, "max_unpool3d pixel_shuffle pixel_unshuffle")


@rule(*aten("channel_shuffle"))
def _channel_shuffle(op: Op) -> ShardingRule:
    return ShardingRule({"self": (labels := op.labels(whole=[1]))}, [labels])


@rule(*aten("im2col"))
def _to_patches(_: Op) -> ShardingRule:
    return ShardingRule({"self": "n___"}, ["n__"])


@rule(*aten("col2im"))
def _from_patches(_: Op) -> ShardingRule:
    return ShardingRule({"self": "n__"}, ["n___"])


@rule(*aten(_with_backward("grid_sampler_2d grid_sampler_3d")))
def _grid_sampler(op: Op) -> ShardingRule:
    points = "dhw"[: len(op.shape("input")) - 2]
    input, grid, output = "nc" + "_" * len(points), f"n{points}_", f"nc{points}"
    inputs = {"input": input, "grid": grid, "grad_output": output}
    if "grad_output" in op.names:
        return ShardingRule(inputs, [input, grid], summed={0: points, 1: "c"})
    return ShardingRule(inputs, [output])


@rule(*aten("affine_grid_generator"))
def _affine_grid(op: Op) -> ShardingRule:
    return ShardingRule(
        {"theta": "n__"},
        ["n" + "_" * (len(op.shape()) - 1)],
        local=lambda call: call.call(size=[call.shape()[0], *op["size"][1:]]),
    )
