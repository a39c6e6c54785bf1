"""The job API: Llama Stack's post-training routes, served by Dagster runs."""
