"""The `fla-layers` command. Only a command that has passed its checks imports torch and transformers."""
