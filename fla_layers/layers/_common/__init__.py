"""Parts that the layers and the decoder share."""
