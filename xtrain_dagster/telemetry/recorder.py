"""What a training loop calls. Callers need not look at the switches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from xtrain_dagster.telemetry.config import TelemetryError, require_positive
from xtrain_dagster.telemetry.job import JobTelemetry, guarded
from xtrain_dagster.telemetry.trace import APPLICATION

TRAINING, VALIDATION, TESTING = "training_loop", "validation_loop", "testing_loop"


class Recorder(JobTelemetry):
    _step_started: float | None = None
    _batch_started = 0.0

    @guarded
    def span_start(self, name: str) -> None:
        self._trace.start(name)

    @guarded
    def span_end(self, name: str) -> None:
        self._trace.stop(name)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        self.span_start(name)
        try:
            yield
        finally:
            self.span_end(name)

    @guarded
    def train_start(
        self,
        step: int = 0,
        samples: int | None = None,
        *,
        iterations_target: int | None = None,
        samples_target: int | None = None,
    ) -> None:
        """`step` and `samples` are what earlier jobs have done."""
        config, counters = self._config, self._counters
        if iterations_target is None:
            iterations_target = config.train_iterations_target
        if samples_target is None:
            samples_target = config.train_samples_target
        batch, length = config.global_batch_size, config.seq_length
        if flops := config.counted_flops_per_sample():
            require_positive("train_iterations_target", iterations_target, " when throughput is on")
            require_positive("train_samples_target", samples_target, " when throughput is on")
            counters.flops_before = step * batch * flops
        self._trace.step = counters.first_step = step
        counters.first_sample = step * batch if samples is None else samples
        counters.training_started = self._clock()
        attributes = {
            "train_iterations_start": step,
            "train_samples_start": counters.first_sample,
            "train_iterations_target": iterations_target,
            "train_samples_target": samples_target,
            "train_tokens_target": length * samples_target if length and samples_target else None,
            "completed_floating_point_operations_overall": counters.flops_overall,
        }
        self._trace.start(TRAINING, attributes)

    @guarded
    def train_end(self) -> None:
        self._trace.stop(TRAINING)

    @guarded
    def step_start(self) -> None:
        self._step_started = self._clock()

    @guarded
    def step_end(
        self,
        tokens: int | None = None,
        loss: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        """`tokens` are this step's over all devices, without padding."""
        if self._step_started is None:
            raise TelemetryError("Telemetry's step_end was called without step_start.")
        config, counters, now = self._config, self._counters, self._clock()
        seconds, self._step_started = now - self._step_started, None
        tokens = None if tokens is None else int(tokens)
        world_size, reported = self._base.world_size, config.is_train_iterations_enabled
        flops = counters.add_step(config, world_size, seconds, now, tokens)
        if loss is not None:
            counters.latest_loss = float(loss)
        self._trace.step = counters.step
        figures = {
            "seconds": seconds,
            "tokens": tokens,
            "tokens_per_second": tokens / seconds if tokens is not None and seconds > 0 else None,
            "flops": flops,
            "loss": loss,
            "learning_rate": learning_rate,
            "peak_memory_bytes": self._peak_memory(),
        }
        self._trace.event(TRAINING, "training_step", figures, reported)
        if counters.step > 1 and counters.step % config.log_every_n_train_iterations == 0:
            update = counters.training_update(config, world_size)
            self._trace.event(TRAINING, "training_metrics_update", update, reported)

    @guarded
    def log(self, figures: Mapping[str, object]) -> None:
        """The trainer's own figures at the current step. Names in `eval_*` are validation's."""
        config = self._config
        if isinstance(loss := figures.get("loss"), int | float):
            self._counters.latest_loss = loss
        training = {name: value for name, value in figures.items() if not name.startswith("eval_")}
        validation = {
            name.removeprefix("eval_"): figures[name] for name in figures if name not in training
        }
        if training and config.is_train_iterations_enabled:
            self._trace.event(APPLICATION, "training_log", training)
        if validation and config.is_validation_iterations_enabled:
            self._trace.event(APPLICATION, "validation_log", validation)

    @guarded
    def validation_start(self) -> None:
        self._trace.start(VALIDATION, reported=self._config.is_validation_iterations_enabled)
        self._batch_started = self._clock()

    @guarded
    def validation_batch_start(self) -> None:
        """Optional: without it a batch starts where the one before it ended."""
        self._batch_started = self._clock()

    @guarded
    def validation_batch_end(self) -> None:
        if VALIDATION not in self._trace.open:
            raise TelemetryError("Telemetry's validation_batch_end was called outside validation.")
        now = self._clock()
        self._counters.validation_batches.add(now - self._batch_started)
        self._batch_started = now

    @guarded
    def validation_end(self, loss: float | None = None) -> None:
        counters = self._counters
        figures = counters.end_loop(VALIDATION) | counters.validation_batches.iteration_times()
        self._trace.event(VALIDATION, "validation_metrics_update", figures | {"loss": loss})
        self._trace.stop(VALIDATION)

    @guarded
    def test_start(self) -> None:
        self._trace.start(TESTING, reported=self._config.is_test_iterations_enabled)

    @guarded
    def test_end(self) -> None:
        self._trace.event(TESTING, "testing_metrics_update", self._counters.end_loop(TESTING))
        self._trace.stop(TESTING)

    @guarded
    def save_start(self, step: int) -> None:
        """From here to `save_end` is the time that training is blocked."""
        self._counters.start_save(step)
        attributes = {
            "checkpoint_strategy": self._config.save_checkpoint_strategy,
            "current_iteration": step,
            "save_checkpoint_attempt_count": self._counters.saves_started,
        }
        self._trace.start(self._save_span, attributes, self._config.is_save_checkpoint_enabled)

    @guarded
    def save_end(self) -> None:
        figures = self._counters.end_save(self._trace.elapsed(self._save_span))
        self._trace.event(self._save_span, "sync_checkpoint_metrics_update", figures)
        self._trace.stop(self._save_span)

    @guarded
    def save_success(self, step: int, size_bytes: int | None = None) -> None:
        """The state of `step` is safe. It may be said from any thread, and after `save_end`."""
        strategy = self._config.save_checkpoint_strategy
        figures = self._counters.succeed_save(step, self._clock())
        figures |= {"checkpoint_strategy": strategy, "checkpoint_size": size_bytes}
        inside = strategy == "sync" and self._save_span in self._trace.open
        span = self._save_span if inside else APPLICATION
        reported = self._config.is_save_checkpoint_enabled
        self._trace.event(span, "save_checkpoint_success", figures, reported)

    def progress_note(self, total_steps: int) -> str:
        """The rate and the time left, from this job's pace with its validation and saves."""
        counters = self._counters
        if counters.training_started is None or not counters.steps.count or self._fault:
            return ""
        elapsed = self._clock() - counters.training_started
        left = elapsed / counters.steps.count * max(0, total_steps - counters.step)
        minutes, seconds = divmod(round(left), 60)
        hours, minutes = divmod(minutes, 60)
        note = f"{hours}h {minutes:02}m left" if hours else f"{minutes}m {seconds:02}s left"
        if counters.real_tokens is None or elapsed <= 0:
            return note
        return f"{counters.real_tokens / elapsed:,.0f} tokens/s, {note}"

    @property
    def _save_span(self) -> str:
        return f"checkpoint_save_{self._config.save_checkpoint_strategy}"
