"""Calls to other models: judges, the fallback of `serve`, teachers and the `endpoint` backend."""
