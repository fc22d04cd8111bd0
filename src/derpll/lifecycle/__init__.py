"""The life of a model that is shipped: learn, score, predict, export, roll back, forget."""
