"""The five stages of a search, Optuna, and the launchers. Runs no user code and never imports torch."""
