"""The `Trainer` of the training commands: exact resumption, atomic checkpoints, and no pickle files."""

import copy
import signal
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from rce_hf.model.rce_model_card import write_model_card
from rce_hf.training.checkpoints import (
    OPTIMIZER_FILE,
    TRAINER_STATE_FILE,
    WEIGHTS_FILE,
    check_same_vocabulary,
    compare_settings,
    read_run_metadata,
)
from rce_hf.training.distributed import gather_values, synchronize_processes
from rce_hf.training.optimizer_state import RestoreOptimizerCallback, gather_optimizer_state, list_optimized_parameters
from rce_hf.training.run_directory import RunDirectory
from rce_hf.training.sharding import gather_shards
from rce_hf.training.signals import StopSignal, WorkerSignalGuard, catch_stop_signals
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# The steps between checks for divergence and stop signals on an accelerator. Each check waits for the device.
_ACCELERATOR_CHECK_INTERVAL = 10
# `GradScaler` halves its scale at each overflow. Below this scale, even unscaled values overflow fp16.
_MIN_LOSS_SCALE = 1.0


class SafeTrainer(Trainer):
    """A `Trainer` that writes its own checkpoints, and stops on divergence or on a signal.

    The training set is read sequentially, so it must be shuffled already and hold the examples of the whole run.

    Args:
        run_directory: The output directory.
        run_metadata: The run's metadata, for `config.pretraining` and the model card. Its "settings" include the data,
            and must equal those of a checkpoint that is resumed.
        build_optimizer: Builds the optimizer for a model.
        **kwargs: The arguments of `Trainer`.

    Attributes:
        held_out_metrics: The metrics of the latest evaluation, and its "step".
    """

    model: PreTrainedModel

    def __init__(
        self,
        *,
        run_directory: RunDirectory,
        run_metadata: dict[str, Any],
        build_optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            if plugin.fsdp_version != 2 or "FULL" not in str(plugin.state_dict_type):
                raise InputError("FSDP needs fsdp_version: 2 and fsdp_state_dict_type: FULL_STATE_DICT.")
        self.args.train_sampling_strategy = "sequential"
        self.run_directory = run_directory
        self.run_metadata = run_metadata
        self.build_optimizer = build_optimizer
        self.held_out_metrics: dict[str, float] = {}
        self._start_time = time.monotonic()
        self._received_signals: list[int] = []
        self._worker_guard = WorkerSignalGuard()
        # The sum stays on the device, and is not finite if any loss was not.
        self._loss_sum = torch.zeros((), device=self.args.device)
        self._check_interval = 1 if self.args.device.type == "cpu" else _ACCELERATOR_CHECK_INTERVAL
        self._step_end = _StepEndCallback(self)
        self.add_callback(self._step_end)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)

    @property
    def saved_model(self) -> PreTrainedModel:
        """The part of `model` that is saved with `save_pretrained`."""
        return self.model

    @property
    def _is_writer(self) -> bool:
        """True in the main process, and with `--save_on_each_node` in one process on each disk."""
        return self.run_directory.is_owner and self.args.should_save

    def run(self) -> None:
        """Train or resume, evaluate, and save the model. Afterwards, `model` is unsharded in every process."""
        with synchronize_processes(self.args):
            self._check_same_settings()
            checkpoint = self._select_checkpoint()
            if checkpoint is not None:
                self._restore_checkpoint(checkpoint)
        # FSDP modifies the modules irreversibly. The copy stays on the CPU.
        unsharded_model = copy.deepcopy(self.model) if self.is_fsdp_enabled else None
        # A signal after the last step is raised only when the model has been saved.
        with catch_stop_signals(defer=True) as self._received_signals:
            try:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
                self.compute_final_metrics()
            finally:
                self._worker_guard.release()
            self._publish_model()
        if unsharded_model is not None:
            unsharded_model.load_state_dict(self._gather_weights(is_recipient=True))
            unsharded_model.config.pretraining = self.model.config.pretraining
            self.model = unsharded_model

    # Resuming

    def _check_same_settings(self) -> None:
        """Each machine reads its own inputs. If they differ, so can the vocabularies and the step counts."""
        settings_by_process = gather_values(self.run_metadata["settings"], self.args)
        for process_index, settings in enumerate(settings_by_process[1:], start=1):
            if changed_settings := compare_settings(settings_by_process[0], settings):
                raise InputError(
                    f"Processes 0 and {process_index} differ in {', '.join(changed_settings)}. "
                    "Every machine needs the same input files and flags."
                )

    def _select_checkpoint(self) -> Path | None:
        argument = self.args.resume_from_checkpoint
        requested = Path(argument) if isinstance(argument, str) else bool(argument)
        checkpoint = self.run_directory.select_checkpoint(self.run_metadata["settings"], requested)
        steps = gather_values(0 if checkpoint is None else read_run_metadata(checkpoint)["step"], self.args)
        if min(steps) != max(steps):
            raise InputError(
                f"Process {steps.index(max(steps))} would resume from step {max(steps):,}, but process "
                f"{steps.index(min(steps))} from step {min(steps):,}. Copy checkpoint-{max(steps)} to --output_dir on "
                "every machine. To avoid this, use a shared disk or --save_on_each_node."
            )
        if requested and checkpoint is None:
            logger.info(
                f"--resume_from_checkpoint has no effect: {self.run_directory.path} has no checkpoint of this run."
            )
        return checkpoint

    def _restore_checkpoint(self, checkpoint: Path) -> None:
        """Restore everything but the step, which `train` reads."""
        check_same_vocabulary(checkpoint, self.processing_class.get_vocab())
        logger.info(f"Resuming from {checkpoint}.")
        # This must precede `train`, in which FSDP shards the weights.
        self._read_weights(checkpoint)
        metadata = read_run_metadata(checkpoint)
        self._start_time -= metadata["seconds"]
        self.held_out_metrics = metadata["held_out"]
        self.add_callback(RestoreOptimizerCallback(checkpoint, self.accelerator.scaler))

    def _read_weights(self, directory: Path) -> None:
        self.saved_model.load_state_dict(load_file(directory / WEIGHTS_FILE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Do nothing. The base class would load the weights again, and cannot load them under FSDP or with heads."""

    # Data loading and evaluation

    def get_train_dataloader(self) -> DataLoader[Any]:
        return self._guard_workers(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: Dataset[Any] | None = None) -> DataLoader[Any]:
        return self._guard_workers(super().get_eval_dataloader(eval_dataset))

    def _guard_workers(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        # accelerate wraps the loader that starts the workers.
        inner_loader = getattr(loader, "base_dataloader", loader)
        inner_loader.worker_init_fn = partial(self._worker_guard.initialize_worker, inner_loader.worker_init_fn)
        return loader

    def compute_final_metrics(self) -> None:
        """Set `held_out_metrics` to the metrics of the final weights."""
        if self.eval_dataset is not None and self.held_out_metrics.get("step") != self.state.global_step:
            self.evaluate()

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        self.held_out_metrics = {
            key.removeprefix("eval_"): value for key, value in metrics.items() if key.startswith("eval_")
        }
        self.held_out_metrics["step"] = self.state.global_step
        return metrics

    # The training step

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        self.optimizer = self.build_optimizer(self.model if model is None else model)
        return self.optimizer

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Tensor | int | None]:
        # This is the first public hook after the previous step's logging and evaluation.
        self.finish_step()
        batches = super().get_batch_samples(*args, **kwargs)
        self._seed_step()
        return batches

    def _seed_step(self) -> None:
        """Derive dropout's seed from the step, so that a checkpoint needs no generator state."""
        entropy = [self.args.seed, self.state.global_step, self.args.process_index]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        if self.args.device.type == "cpu":
            # `torch.manual_seed` is slow here: it records a stack trace for each uninitialized device type.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._loss_sum += loss
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if self.is_fsdp_enabled:
            return super()._clip_grad_norm(model)
        # The base class traverses all modules at every step.
        return self.accelerator.clip_grad_norm_(list_optimized_parameters(self.optimizer), self.args.max_grad_norm)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # The base class traverses all parameters at every step, and its estimate does not apply to this model.
        return 0

    def finish_step(self) -> None:
        """After a step's logging and evaluation: check for divergence, save if that is due, and stop on a signal."""
        if not self._step_end.is_pending:
            return
        self._step_end.is_pending = False
        step = self.state.global_step
        should_save = self._step_end.should_save
        # All processes must check at the same steps, so only a single process can react to a signal immediately.
        is_signaled_alone = bool(self._received_signals) and self.args.world_size == 1
        is_check_due = step % self._check_interval == 0 or self.control.should_training_stop
        if not (is_check_due or should_save or is_signaled_alone):
            return

        has_diverged, is_signaled = self._reduce_any([self._has_diverged(), bool(self._received_signals)])
        if has_diverged:
            raise self._build_divergence_error()
        if should_save or is_signaled:
            self._write_checkpoint()
        if is_signaled:
            logger.info(f"Saved step {step:,}. The same command resumes from there.")
            if self.run_directory.overwrite:
                logger.info("Keep --overwrite_output_dir to resume. To restart, delete the checkpoint first.")
            raise StopSignal(self._received_signals[0] if self._received_signals else signal.SIGINT)

    def _has_diverged(self) -> bool:
        scaler = self.accelerator.scaler
        if scaler is not None and scaler.is_enabled():
            # The scaler skips a step whose loss or gradients overflow, so only persistent overflow is divergence.
            return scaler.get_scale() < _MIN_LOSS_SCALE
        return not self._loss_sum.isfinite()

    def _reduce_any(self, flags: list[bool]) -> list[bool]:
        """Return, for each flag, whether any process has set it."""
        if self.args.world_size == 1:
            return flags
        counts = self.accelerator.reduce(torch.tensor(flags, dtype=torch.int32, device=self.args.device), "sum")
        return [count > 0 for count in counts.tolist()]

    def _build_divergence_error(self) -> InputError:
        return InputError(
            f"Training diverged by step {self.state.global_step:,}: the loss, gradients or weights are not finite. "
            "That step was not saved. Restart with a lower --learning_rate."
        )

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model, its tokenizer and its card, unless a weight is not finite. Every process must call this.

        Args:
            output_dir: The directory to write, by default `args.output_dir`.
            _internal_call: Ignored, because this method never uploads.
        """
        weights = self._gather_weights(is_recipient=self._is_writer)
        self.model.config.pretraining = self.run_metadata | {
            "step": self.state.global_step,
            "seconds": round(time.monotonic() - self._start_time, 1),
            "held_out": self.held_out_metrics,
        }
        with synchronize_processes(self.args):
            if self._is_writer:
                self._write_model(Path(output_dir or self.args.output_dir), weights)

    def _gather_weights(self, is_recipient: bool) -> dict[str, Tensor]:
        """Return the full weights, or under FSDP none unless `is_recipient`. Every process must call this."""
        if not self.is_fsdp_enabled:
            return self.model.state_dict()
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        # accelerate would gather the weights in process 0 only.
        weights = {}
        for name, shard in get_model_state_dict(self.model).items():
            weight = gather_shards(cast(Tensor, shard))
            if is_recipient:
                weights[name] = weight.cpu()
        return weights

    def _write_model(self, directory: Path, weights: dict[str, Tensor]) -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise self._build_divergence_error()
        self._write_weights(directory, weights)
        self.processing_class.save_pretrained(directory)
        model_name = self.args.hub_model_id or self.run_directory.path.resolve().name
        write_model_card(self.saved_model, directory, model_name)

    def _write_weights(self, directory: Path, weights: dict[str, Tensor]) -> None:
        model = self.saved_model
        # transformers writes in process 0 only, even with `--save_on_each_node`.
        model.should_save_on_this_rank = lambda is_main_process: is_main_process
        try:
            model.save_pretrained(directory, state_dict=weights)
        finally:
            del model.should_save_on_this_rank

    def _write_checkpoint(self) -> None:
        staging_directory = self.run_directory.scratch_directory / f"checkpoint-{self.state.global_step}"
        self.save_model(str(staging_directory))
        tensors, metadata = gather_optimizer_state(self.optimizer, self.lr_scheduler, self.accelerator.scaler)
        with synchronize_processes(self.args):
            if self._is_writer:
                save_file(tensors, staging_directory / OPTIMIZER_FILE, metadata)
                self.state.save_to_json(str(staging_directory / TRAINER_STATE_FILE))
        # No machine publishes until all have written, so a full disk leaves the same latest checkpoint on each.
        with synchronize_processes(self.args):
            if self._is_writer:
                self.run_directory.publish_checkpoint(staging_directory, self.args.save_total_limit)
        self.callback_handler.on_save(self.args, self.state, self.control)

    def _publish_model(self) -> None:
        self.save_model(str(self.run_directory.model_swap.staging_directory))
        with synchronize_processes(self.args):
            if self._is_writer:
                self.run_directory.publish_model()
                logger.info(f"Saved the model in {self.run_directory.path}.")


class _StepEndCallback(TrainerCallback):
    """Redirects save requests to `SafeTrainer.finish_step`, because `Trainer` would write pickle files in place."""

    def __init__(self, trainer: SafeTrainer) -> None:
        # A reference cycle would keep the optimizer's memory allocated after the run.
        self._trainer = weakref.proxy(trainer)
        self.is_pending = False
        self.should_save = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_pending = True
        self.should_save = control.should_save
        control.should_save = False

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.finish_step()
