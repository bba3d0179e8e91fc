"""This package holds the programs that users build call by call, as in Paddle's static mode."""

from oarlock.compat.graph import assumptions, torch_calls
from oarlock.compat.graph.tracer import TRACER

TRACER.record_call = torch_calls.record_torch_call
TRACER.assume = assumptions.assumed
