"""Joins the ranks' reports into incidents. The decisions are pure functions; `coordinator` holds the state."""
