"""Why a turn was cold, and what it cost, without keeping text. No I/O."""
