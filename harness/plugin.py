"""The name by which pytest knows the plugin, as in `-p harness.plugin`."""

pytest_plugins = ["harness.workloads.pytest.plugin"]
