"""Do the results of the papers that this package implements reproduce?

python benchmarks/papers.py [rce_words] [rce_next_sentence] [nepali_similarity] [nepali_entities] [korean] [alignment]

With `--full`, the papers' methods train for their published number of steps, which needs a GPU.
"""

from common import run_sections
from paper_sections import alignment, korean, nepali, rce

SECTIONS = {
    "rce_words": rce.report_word_tasks,
    "rce_next_sentence": rce.report_next_sentence,
    "nepali_similarity": nepali.report_similarity,
    "nepali_entities": nepali.report_entities,
    "korean": korean.report_graphemes,
    "alignment": alignment.report_alignment_methods,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
