"""Checks each batch on the host, before the device sees it: against limits learned from the model, and for NaN."""
