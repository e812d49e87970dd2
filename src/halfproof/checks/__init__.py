"""The one path from a case to a result, shared by the plugin, the command and the library."""
