"""The judge as a service: over HTTP, and over MCP."""
