"""From text files to the windows of tokens that a model trains on."""
