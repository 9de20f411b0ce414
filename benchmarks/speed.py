"""How fast is RCE, and how much memory does it use, compared with subword models?

python benchmarks/speed.py [calls] [steps] [loader] [base] [encoder] [tokenizer]

A GPU is used if there is one.
"""

from functools import partial

from common import run_sections
from harness.measurement import run_in_new_process
from speed_sections.base_inference import report_base_inference
from speed_sections.calls import report_calls
from speed_sections.encoder import report_encoder
from speed_sections.loader import report_loader
from speed_sections.pretraining_steps import report_pretraining_steps
from speed_sections.tokenizer import report_tokenizer

SECTIONS = {
    "calls": report_calls,
    "steps": report_pretraining_steps,
    "loader": report_loader,
    "base": report_base_inference,
    # These two start thread pools or CUDA, after which a process cannot fork safely. The other sections fork.
    "encoder": partial(run_in_new_process, report_encoder, start_method="spawn"),
    "tokenizer": partial(run_in_new_process, report_tokenizer, start_method="spawn"),
}

if __name__ == "__main__":
    run_sections(SECTIONS)
