"""These are the datasets' settings, under Paddle's names."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeFloat,
    PositiveInt,
    ValidationError,
)

from oarlock.base.errors import ArgumentError, unknown_name
from oarlock.data.slot import Slot, slots_of


class DatasetSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    batch_size: Annotated[int, Field(gt=0, lt=2**63)] = 1
    thread_num: Annotated[int, Field(gt=0, le=1024)] = 1
    use_var: tuple[InstanceOf[Slot], ...] = ()
    pipe_command: str = "cat"
    input_type: int = 0
    fs_name: str = ""
    fs_ugi: str = ""
    download_cmd: str = "cat"

    def changed(self, **changes: Any) -> Self:
        if unknown := changes.keys() - type(self).model_fields:
            raise unknown_name("dataset setting", min(unknown), type(self).model_fields)
        if "use_var" in changes:
            changes["use_var"] = slots_of(changes["use_var"])
        if changes.get("input_type"):
            raise ArgumentError(
                "input_type must be 0, which gives each example's sparse slot one sequence. "
                "Use lod_reset for other offsets."
            )
        try:
            return type(self)(**dict(self) | changes)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ArgumentError(
                f"{fault['loc'][0]} cannot be {fault['input']!r}. {fault['msg']}."
            ) from None


class MemorySettings(DatasetSettings):
    #: Each id has this many lines, which become one example. Below 1, no lines are merged.
    merge_size: int = -1
    parse_ins_id: bool = False
    parse_content: bool = False
    fea_eval: bool = False
    # These tune parts of Paddle that are not here.
    queue_num: PositiveInt | None = None
    fleet_send_batch_size: PositiveInt | None = 1024
    fleet_send_sleep_seconds: NonNegativeFloat | None = 0
    candidate_size: PositiveInt = 10000


class BoxSettings(MemorySettings):
    rank_offset: str = ""
    pv_batch_size: PositiveInt = 1
    parse_logkey: bool = False
    merge_by_sid: bool = False
    enable_pv_merge: bool = False
