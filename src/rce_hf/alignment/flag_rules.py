"""The conditions under which a flag of `align` has no effect."""

from rce_hf.training.flags import EVALUATION_FLAGS, NO_BACKBONE_RULE, REFUSE, STREAM_RULE, Rule

FLAG_RULES = [
    Rule(REFUSE, "weights text_column min_count", "there is no corpus", lambda run: not run.sources),
    STREAM_RULE,
    NO_BACKBONE_RULE,
    Rule(REFUSE, "mlm_head next_sentence decoder_layers", "an aligned model keeps its source's head"),
    Rule(
        REFUSE,
        f"{EVALUATION_FLAGS} eval_strategy",
        "an alignment is evaluated once, after training",
        lambda run: run.overrides.get("eval_strategy") != "no",
    ),
    Rule(
        REFUSE,
        "noise_kinds",
        "alignment always edits letters too, so list at least one other noise type",
        lambda run: set(run.noise_kinds or ()) == {"misspelling"},
    ),
    Rule(REFUSE, "max_lexicon min_count dictionary", "a --preset has no lexicon", lambda run: run.preset),
    Rule(REFUSE, "glyph_model", "only --preset char-e uses glyphs", lambda run: run.preset != "char-e"),
    Rule(
        REFUSE,
        "noise",
        "alignment learns from corrupted words, so the rate must be positive",
        lambda run: run.noise == 0 and not run.preset,
    ),
]
