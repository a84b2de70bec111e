"""From a task to a scored group: inference client, workflows, rewards, embedded server."""
