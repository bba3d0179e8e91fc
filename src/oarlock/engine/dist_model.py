"""`to_static`, and the `DistModel` that it returns."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor

from oarlock.base import environment
from oarlock.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    UnfitCallError,
    UsageError,
    unknown_name,
)
from oarlock.checkpoint.state import live
from oarlock.comm import world
from oarlock.engine import flat_state
from oarlock.engine.call import Call, Mode
from oarlock.engine.compiler import Executable
from oarlock.engine.eager_runner import EagerRunner
from oarlock.engine.graph_runner import GraphRunner
from oarlock.engine.runner import Runner
from oarlock.engine.schedule import Schedule
from oarlock.engine.state import ModelState
from oarlock.engine.task import Task
from oarlock.engine.verify import Verification, verify
from oarlock.parallel.loader.api import ShardedLoader, first_batch
from oarlock.parallel.optimizer import ShardedOptimizer, check_optimizer
from oarlock.parallel.wrapper import Wrapper, check_same_model
from oarlock.planner.plans import Plan
from oarlock.planner.strategy import Strategy
from oarlock.program._torch import pytree
from oarlock.program.program import Program, Role
from oarlock.tensor.mesh import ProcessMesh


def to_static(
    layer: nn.Module,
    loader: Iterable[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: optim.Optimizer | None = None,
    strategy: Strategy | None = None,
    input_spec: None = None,
) -> "DistModel":
    """Shards an unmodified model, and returns its training step. Every rank calls it.

    The model keeps its weights. Those that the plan cuts become distributed tensors.

    Args:
        layer: The model: on this rank's device, or on the meta device.
        loader: Its first batch gives the shapes to plan for. Without one, the first call does.
        loss: `loss(outputs, label)` or `loss(outputs)`. It returns the loss, or that and a dict of
            metrics.
        optimizer: Any `torch.optim` optimizer that needs no closure.
    """
    if input_spec is not None:
        raise ArgumentError(
            "input_spec is not supported. The loader or the first call gives the shapes."
        )
    return DistModel(layer, loader, loss, optimizer, strategy)


class DistModel:
    """A step of a sharded model. Every rank makes the same calls.

    It starts in `train` mode if it has a loss and an optimizer, in `eval` mode with a loss alone,
    and otherwise in `predict` mode.
    """

    def __init__(
        self,
        layer: nn.Module,
        loader: Iterable[Any] | None = None,
        loss: Callable[..., Any] | None = None,
        optimizer: optim.Optimizer | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        model, strategy = _checked_model(layer), _checked_strategy(strategy)
        if loss is not None and not callable(loss):
            raise ArgumentTypeError(
                f"loss must be a function or a module, not a {type(loss).__name__}."
            )
        self._given_optimizer, inner = optimizer, _checked_optimizer(optimizer)
        size = world.init_parallel_env().nranks
        if strategy.seed is not None:
            torch.manual_seed(strategy.seed)
        self._task = Task(model, loss, strategy, _device_of(model))
        self._state = ModelState(model, inner, self._task.device)
        self._schedule = Schedule(strategy)
        _start_alike(self._state)
        self._runner: Runner
        if strategy.full_graph:
            self._runner = GraphRunner(self._task, self._state)
            self._optimizer = inner
            if inner is not None:
                inner.empty_state = self._runner.empty_state  # type: ignore[attr-defined]
        else:
            self._runner = EagerRunner(self._task, self._state)
            self._optimizer = self._runner.optimizer
            if isinstance(self._optimizer, ShardedOptimizer):
                inner.empty_state = self._optimizer.empty_state  # type: ignore[union-attr]
        self._mode: Mode = "train"
        self._training_flags: dict[nn.Module, bool] = {}
        if loss is None or optimizer is None:
            self._switch("predict" if loss is None else "eval")
        if isinstance(loader, ShardedLoader):
            loader._distribute_over(ProcessMesh(range(size)))
        self._sample = None if loader is None or not strategy.full_graph else first_batch(loader)
        self._plan_from_sample(self._mode, is_needed=False)
        if isinstance(self._runner, GraphRunner):
            self._runner.deferred.allocate()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One step on the global batch. It returns the loss, or in `predict` mode the outputs.

        Keywords go to the model. Of two or more positional arguments the last goes to the loss,
        except in `predict` mode.
        """
        returned = self._runner.run(Call(self._mode, args, kwargs), self._schedule.loss_weight)
        if self._mode == "train":
            # Or a scheduler would warn of an update that merging or an overflow has put off.
            self._given_optimizer._opt_called = True  # type: ignore[union-attr]
            self._schedule.after_backward(self._runner)
        if self._task.strategy.return_numpy:
            return pytree.tree_map_only(Tensor, _to_numpy, returned)
        return returned

    def train(self) -> None:
        """Calls now update the model. Its layers are again as they were before `eval`."""
        if self._task.loss is None or self._optimizer is None:
            raise UsageError("Training needs a loss and an optimizer. Pass both to to_static.")
        self._switch("train")

    def eval(self) -> None:
        """Calls now return the loss, and change nothing."""
        if self._task.loss is None:
            raise UsageError("Evaluation needs a loss. Pass one to to_static.")
        self._switch("eval")

    def predict(self) -> None:
        """Calls now return the model's outputs."""
        self._switch("predict")

    @property
    def plan(self) -> Plan:
        """The plan of the latest call. Print it, or `save` it."""
        if self._runner.plan is None:
            self._plan_from_sample(self._mode, is_needed=True)
        assert self._runner.plan is not None
        return self._runner.plan

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradients' norm at the last update, before clipping; None without `clip_norm`."""
        return self._schedule.grad_norm

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Runs this batch sharded and unsharded, and raises unless results and gradients agree.

        Nothing changes. Each rank needs room for the whole model. Dropout keeps every element.
        """
        call = Call(self._mode, args, kwargs)
        return verify(self._task, self._runner, self._state, call, self._schedule.loss_weight)

    def gather_model(self) -> nn.Module:
        """A whole copy of the model as it is now, on every rank."""
        return self._runner.plain_model()

    def state_dict(self, mode: str = "all", split_fusion: bool = True) -> dict[str, Any]:
        """`"param"`: the model's own. `"opt"`: `optimizer.<parameter>.<name>`. `"all"`: both.

        What the plan cuts is a distributed tensor. `split_fusion` has no effect: none are fused.
        """
        if mode not in ("param", "opt", "all"):
            raise unknown_name("mode", str(mode), ("param", "opt", "all"))
        self._runner.initialize()
        state = {} if mode == "opt" else dict(self._task.model.state_dict())
        if mode != "param" and self._optimizer is not None:
            state |= flat_state.optimizer_state(self._state, self._optimizer)
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gives in any mode, under any plan, or the plain model's."""
        flat_state.load(self._state, self._optimizer, state_dict)

    load_state_dict = set_state_dict

    def checkpoint_parts(self, is_saving: bool) -> dict[str, Any]:
        """What a checkpoint keeps: the model under the step's own key, and the rest beside it."""
        if is_saving:
            self._runner.initialize()
            if self._schedule.passes:
                warnings.warn("Gradients that are still being merged are not saved.", stacklevel=1)
        parts = {
            "": self._task.model,
            "optimizer": self._optimizer,
            "loss_scale": self._schedule.loss_scale,
        }
        return {name: each for name, each in parts.items() if each is not None}

    def dist_main_program(self, mode: Mode | None = None) -> Program:
        """This rank's program for the latest call in that mode, by default the present one."""
        return self._executable(mode).local

    def serial_main_program(self, mode: Mode | None = None) -> Program:
        """The same before it was partitioned."""
        return self._executable(mode).captured.program

    def dist_startup_program(self, mode: Mode | None = None) -> Program:
        """The state that this rank holds. It has no operators: PyTorch's layers set their own."""
        return _state_of(self.dist_main_program(mode))

    def serial_startup_program(self, mode: Mode | None = None) -> Program:
        """The same before it was partitioned."""
        return _state_of(self.serial_main_program(mode))

    def _switch(self, mode: Mode) -> None:
        model, roots = self._task.model, self._task.modules
        if self._mode == "train":
            self._training_flags = {x: x.training for root in roots for x in root.modules()}
        was_training = self._training_flags.get(model)
        for root in roots:
            root.train(mode == "train")
        if mode == "train" and was_training:
            for layer, flag in self._training_flags.items():
                layer.training = flag
        self._mode = mode

    def _plan_from_sample(self, mode: Mode, is_needed: bool) -> None:
        """If the loader's batch is not what the calls will pass, planning waits for them."""
        sample = self._sample
        if sample is None:
            if is_needed:
                raise UsageError(
                    "There is no plan before the first call, unless a loader gives a batch."
                )
            return
        args, kwargs = _as_arguments(sample)
        if mode == "predict" and self._task.loss is not None and args[1:]:
            args.pop()
        try:
            self._runner.prepare(Call(mode, args, kwargs))
        except UnfitCallError:
            if is_needed:
                raise

    def _executable(self, mode: Mode | None) -> Executable:
        if (mode := mode or self._mode) not in get_args(Mode):
            raise unknown_name("mode", str(mode), get_args(Mode))
        if not isinstance(self._runner, GraphRunner):
            raise UsageError("With full_graph=False the step runs eagerly, and has no program.")
        if mode not in self._runner.compiler.latest:
            before, plan = self._mode, self._runner.plan
            if mode != before:
                getattr(self, mode)()
            try:
                self._plan_from_sample(mode, is_needed=True)
            finally:
                if before != mode:
                    self._switch(before)
                self._runner.plan = plan or self._runner.plan
        return self._runner.compiler.latest[mode]


def _as_arguments(batch: Any) -> tuple[list[Any], Mapping[str, Any]]:
    if isinstance(batch, Mapping):
        return [], batch
    return list(batch) if isinstance(batch, list | tuple) else [batch], {}


def _checked_model(layer: nn.Module) -> nn.Module:
    is_wrapped = isinstance(layer, Wrapper | nn.parallel.DistributedDataParallel)
    if is_wrapped or not isinstance(layer, nn.Module):
        raise ArgumentTypeError(
            f"Expected an unwrapped torch.nn.Module, not a {type(layer).__name__}."
        )
    if lazy := [name for name, each in layer.named_parameters() if nn.parameter.is_lazy(each)]:
        raise ArgumentError(f"{lazy[0]} has no shape yet. Run the model once before to_static.")
    return live.unwrapped(layer)


def _checked_strategy(strategy: Strategy | None) -> Strategy:
    if not isinstance(strategy, Strategy | None):
        raise ArgumentTypeError(f"strategy must be a Strategy, not a {type(strategy).__name__}.")
    strategy = Strategy() if strategy is None else strategy.model_copy(deep=True)
    for name in strategy.unheeded():
        warnings.warn(
            f'Strategy.{name} has settings, but does nothing without "enable".', stacklevel=4
        )
    return strategy


def _checked_optimizer(optimizer: optim.Optimizer | None) -> optim.Optimizer | None:
    if isinstance(optimizer, ShardedOptimizer):
        if optimizer._shard_fn or optimizer._accumulation_steps > 1:
            raise ArgumentError(
                "Under to_static, Strategy.sharding and Strategy.gradient_merge take the place of "
                "shard_optimizer's shard_fn and gradient_accumulation_steps."
            )
        optimizer = optimizer._inner
    if optimizer is not None:
        check_optimizer(optimizer)
    if isinstance(optimizer, optim.LBFGS):
        raise ArgumentError("LBFGS runs the model from within its step, which to_static cannot do.")
    return optimizer


def _device_of(model: nn.Module) -> torch.device:
    devices = {each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta}
    if len(devices) > 1:
        raise ArgumentError(f"The model must be on one device, not on {sorted(map(str, devices))}.")
    return next(iter(devices), environment.ParallelEnv().device)


def _start_alike(state: ModelState) -> None:
    """The first rank's weights go to all, as under `DataParallel`."""
    transport, tensors = world.member_transport(None), state.tensors()
    check_same_model(tensors, transport)
    for tensor in tensors.values():
        tensor.grad = None
        if not (isinstance(tensor, DTensor) or tensor.is_meta):
            transport.broadcast(tensor.detach(), 0, sync=True)


def _state_of(program: Program) -> Program:
    startup = Program()
    for key, node in program.inputs.items():
        if node.meta["role"] in (Role.PARAMETER, Role.BUFFER):
            startup.add_input(key, node.meta["role"], node.meta["type"])
    return startup


def _to_numpy(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
