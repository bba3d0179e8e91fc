"""The text and the dtype that the examples train with, and the progress line that they print."""

import sysconfig
import time
from pathlib import Path

import torch

import oarlock.distributed as dist


def add_text_options(parser):
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own sources)")
    parser.add_argument("--encoding", default="utf-8-sig", help="that file's (default: UTF-8)")


def add_dtype_option(parser):
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        help="of the matmuls (default: bfloat16 if every rank's device has it)",
    )


def uses_bfloat16(options):
    """A device without bfloat16 instructions would emulate them, which is slower than float32."""
    if options.dtype:
        return options.dtype == "bfloat16"
    if dist.ParallelEnv().device.type == "cuda":
        has_it = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_it = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
    dist.all_gather_object(on_each_rank := [], has_it)
    return all(on_each_rank)


def read_text(options):
    if options.text is None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return "".join(source.read_text("utf-8") for source in sources)
    try:
        return options.text.read_text(options.encoding)
    except UnicodeError as error:
        raise SystemExit(f"Cannot read {options.text}: {error}. Name its --encoding.") from None
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {options.text}: {error}") from None


def encode(text):
    """The text's alphabet, and each character's number in it."""
    alphabet = sorted(set(text))
    number_of = {character: number for number, character in enumerate(alphabet)}
    return alphabet, torch.tensor([number_of[character] for character in text], dtype=torch.int64)


def windows_of(tokens, length):
    if len(tokens) < length:
        raise SystemExit(f"The text has {len(tokens)} tokens, and training needs {length} or more.")
    return tokens.unfold(0, length, 1)


def global_batches(tokens, batch, length, steps, done=0):
    """The same on every rank, and in every run."""
    generator, windows = torch.Generator().manual_seed(0), windows_of(tokens, length)
    for starts in torch.randint(len(windows), (steps, batch), generator=generator)[done:]:
        yield windows[starts]


def own_share_of_batches(*arguments):
    for samples in global_batches(*arguments):
        yield samples.tensor_split(dist.get_world_size())[dist.get_rank()]


def positive(text):
    """An argparse type."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def say(*words):
    if dist.get_rank() == 0:
        print(*words, flush=True)


class Progress:
    """Prints twenty lines or so in a run."""

    def __init__(self, steps, done=0):
        self._steps, self._step = steps, done
        self._losses, self._tokens, self._since = [], 0, time.perf_counter()

    def update(self, loss, tokens):
        self._step, self._tokens = self._step + 1, self._tokens + tokens
        self._losses.append(loss.item())
        if self._step % max(self._steps // 20, 1) and self._step not in (1, self._steps):
            return
        now, mean = time.perf_counter(), sum(self._losses) / len(self._losses)
        bar = "#" * (20 * self._step // self._steps)
        say(
            f"[{bar:.<20}] step {self._step:>4}/{self._steps}  loss {mean:.4f}"
            f"  {self._tokens / (now - self._since):>7,.0f} tokens/s"
        )
        self._losses, self._tokens, self._since = [], 0, now
