"""modded-nanogpt's optimizer track, by Keller Jordan. Start at `model.py`."""
