"""From a run's results to pictures, loggers, the history and the report. Nothing here sees the model."""
