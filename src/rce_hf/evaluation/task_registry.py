"""The registry of evaluation tasks, and `evaluate`, which runs a task by its name."""

import importlib
from typing import TYPE_CHECKING, Any

from rce_hf.evaluation.results import Comparison, assign_model_names
from rce_hf.utils.errors import InputError
from rce_hf.utils.process_state import preserve_random_state

if TYPE_CHECKING:
    from rce_hf.evaluation.base_tasks import Task

# For each task name, its class and its help text. The classes are imported on demand, because scikit-learn and
# `evaluate` take seconds to import.
TASKS = {
    "topk": ("semantics.TopK", "the fraction of a word's nearest neighbors that are in its category"),
    "odd-one-out": ("semantics.OddOneOut", "detect the outlier among the words of a category"),
    "similarity": ("semantics.Similarity", "the correlation of cosine similarities with human ratings"),
    "declension": ("morphology.Declension", "predict the declension from the nominative and genitive"),
    "case-number": ("morphology.CaseNumber", "predict the case and number of the forms of unseen lemmas"),
    "clusters": ("clustering.Clusters", "compare k-means clusters and nearest neighbors with a treebank's tags"),
    "chiasmus": ("chiasmus.Chiasmus", "detect chiasmi among A B B' A' candidates"),
    "metaphor": ("metaphor.Metaphor", "detect metaphors among adjective-noun phrases"),
    "ner": ("lstm_probes.NamedEntities", "tag named entities with an LSTM over frozen vectors"),
    "perplexity": ("lstm_probes.Perplexity", "predict the next word with an LSTM over frozen vectors"),
    "tagging": ("tagging.Tagging", "fine-tune an encoder to tag words"),
    "classification": ("classification.Classification", "fine-tune an encoder to classify texts"),
    "next-sentence": ("next_sentence.NextSentence", "fine-tune an encoder to select the next of four sentences"),
}


def get_task_class(task_name: str) -> type["Task"]:
    """Import the class of a task.

    Args:
        task_name: A key of `TASKS`.

    Returns:
        A dataclass that takes the data, and the task's options as keyword arguments.
    """
    if task_name not in TASKS:
        raise InputError(f"There is no task {task_name!r}. The tasks are {', '.join(TASKS)}.")
    class_path, _ = TASKS[task_name]
    module_name, class_name = class_path.split(".")
    return getattr(importlib.import_module(f"rce_hf.evaluation.{module_name}"), class_name)


@preserve_random_state(include_cuda=True)
def evaluate(task: str, models: Any, data: Any, **options: Any) -> Comparison:
    """Score models on the same data and folds.

    Args:
        task: The name of a task, as listed by `rce-hf evaluate --help`.
        models: One model, a list of models, or a mapping from names to models. A model is a checkpoint, a word2vec,
            GloVe or fastText file, `WordVectors`, or gensim's `KeyedVectors`. The tasks that fine-tune take the
            directory or Hub name of any encoder.
        data: The path of a file, or its rows or sentences.
        **options: The flags of `rce-hf evaluate TASK`.

    Returns:
        The scores of each model.
    """
    models_by_name = assign_model_names(models)
    loaded_task = get_task_class(task)(data, **options)
    results = {name: loaded_task.evaluate_model(model) for name, model in models_by_name.items()}
    return Comparison(task, loaded_task.summary, results)
