"""Loads the plugin from this checkout, so that `pytest cases` works with only the dependencies installed.

pytest puts this file's folder on sys.path. Where the harness is installed too, the plugin is loaded only once.
"""

pytest_plugins = ["harness.plugin"]
