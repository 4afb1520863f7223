"""From files and data sets to the tokens that a model trains on."""
