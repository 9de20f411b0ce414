"""Time and peak memory of each user-facing call, for RCE and for a baseline."""

import gc
import time

from harness.measurement import get_peak_megabytes
from harness.tables import print_header, print_row
from transformers import AutoModel, AutoTokenizer, logging

from speed_sections import workloads
from speed_sections.comparison import PADDED_TENSOR_OPTIONS, cache, compare_systems

IMPORT_STATEMENT = "from transformers import AutoModel, AutoTokenizer, BertModel"
# The batch size, the number of timed calls, and whether each text fills 512 positions.
INPUT_SHAPES = {
    "1 sentence": (1, 300, False),
    "64 sentences": (64, 8, False),
    "1 × 512": (1, 30, True),
    "64 × 512": (64, 3, True),
}
# The function that builds each workload, followed by its arguments after `system`.
WORKLOADS = {
    "Import": (
        workloads.build_command,
        ["python", "-c", f"import rce_hf; {IMPORT_STATEMENT}"],
        ["python", "-c", IMPORT_STATEMENT],
    ),
    "`--help`, against `transformers --help`": (
        workloads.build_command,
        ["rce-hf", "--help"],
        ["transformers", "--help"],
    ),
    "Load the tokenizer": (workloads.build_loading, AutoTokenizer),
    "Load the model": (workloads.build_loading, AutoModel),
    "Tokenize 1 sentence": (workloads.build_tokenization, 1, 2000, {}),
    "Tokenize 32, to tensors": (workloads.build_tokenization, 32, 200, PADDED_TENSOR_OPTIONS),
    "Tokenize 1,000": (workloads.build_tokenization, 1000, 15, {}),
    "Tokenize 1,000, with offsets": (workloads.build_tokenization, 1000, 15, {"return_offsets_mapping": True}),
    "`datasets.map`, 100 rows": (workloads.build_dataset_map, 100, 10),
    "`datasets.map`, 50,000 rows": (workloads.build_dataset_map, 50_000, 1),
    **{
        f"{name} collator, {batch_size} rows": (workloads.build_collation, batch_size, 4000 // batch_size, use_masking)
        for name, use_masking in (("Padding", False), ("Masking", True))
        for batch_size in (4, 64)
    },
    **{f"Forward, {name}": (workloads.build_forward_pass, *shape) for name, shape in INPUT_SHAPES.items()},
    **{
        f"Forward, {name}, same kernel": (workloads.build_same_kernel_forward_pass, *INPUT_SHAPES[name])
        for name in ("64 sentences", "1 × 512", "64 × 512")
    },
    **{
        f"Pipeline {task}, {text_count}": (workloads.build_pipeline, task, text_count, call_count)
        for task in ("feature-extraction", "text-classification", "token-classification", "fill-mask")
        for text_count, call_count in ((1, 100), (128, 2))
    },
    "Fine-tune, 30 steps of 8": (workloads.build_fine_tuning, 8, 30),
    "Fine-tune, 8 steps of 64": (workloads.build_fine_tuning, 64, 8),
    **{
        f"ONNX, {name}": (workloads.build_onnx_inference, *INPUT_SHAPES[name])
        for name in ("1 sentence", "64 sentences", "1 × 512")
    },
    **{
        f"Aligned, {batch_size} {condition}, against its source": (
            workloads.build_aligned_inference,
            batch_size,
            call_count,
            noise_level,
        )
        for condition, noise_level in (("clean", 0), ("noisy", 0.1))
        for batch_size, call_count in ((1, 80), (32, 3))
    },
    "`encode`, 20 words, against fastText": (workloads.build_word_encoding, 20, 2000),
    "`encode`, 100,000 words, against fastText": (workloads.build_word_encoding, 100_000, 1),
    "`most_similar`, against gensim": (workloads.build_neighbor_search,),
    "`vectors`, 1,000 sentences, against fastText": (workloads.build_vector_training, 1000),
    "`vectors`, 50,000 sentences, against fastText": (workloads.build_vector_training, 50_000),
}


def measure_call(system, build_workload, *arguments):
    """Return the mean seconds per call, and the peak memory of the process in MB."""
    logging.set_verbosity_error()
    call, (warm_up_input, *timed_inputs) = build_workload(system, *arguments)
    call(warm_up_input)
    # A full garbage collection traverses the libraries' objects, and would add its time to an arbitrary system.
    gc.freeze()
    start_time = time.perf_counter()
    for timed_input in timed_inputs:
        call(timed_input)
    return (time.perf_counter() - start_time) / len(timed_inputs), get_peak_megabytes()


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def report_calls():
    cache.compute_result("prepare", workloads.save_models)
    cache.compute_result("export", workloads.export_onnx_models)
    cache.compute_result("fit_fasttext", workloads.save_fasttext_model)
    print_header("Call", "RCE", "Baseline", "Speedup", "Peak MB, RCE", "Peak MB, baseline")
    for label, workload in WORKLOADS.items():
        results = compare_systems(label, measure_call, ("rce", "baseline"), *workload)
        (rce_seconds, rce_peak), (baseline_seconds, baseline_peak) = results
        # A command runs in a subprocess, whose memory is not measured.
        peaks = ("", "") if workload[0] is workloads.build_command else (round(rce_peak), round(baseline_peak))
        speedup = f"{baseline_seconds / rce_seconds:.2f}x"
        print_row(label, format_duration(rce_seconds), format_duration(baseline_seconds), speedup, *peaks)
