"""The records that a replica makes, as it makes them."""


def watch_turns(replica):
    turns, recorder = [], replica.insights._recorder
    record = recorder.record
    recorder.record = lambda *args: turns.append(turn := record(*args)) or turn
    return turns
