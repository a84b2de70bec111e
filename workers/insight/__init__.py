"""What a person learns of a run: status, progress, warnings, audits, checks and metric sinks."""
