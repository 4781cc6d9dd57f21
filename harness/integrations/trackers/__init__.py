"""The experiment trackers wandb and MLflow."""
