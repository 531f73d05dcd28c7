"""The speedrun's `step:10/20 val_loss:3.2 train_time:5ms` logs. Nothing here imports torch."""
