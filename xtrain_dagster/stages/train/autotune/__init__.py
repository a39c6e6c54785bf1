"""The `autotune_plan` stage: measuring the fastest settings that fit."""
