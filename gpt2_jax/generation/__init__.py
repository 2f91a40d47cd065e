"""From a prompt's ids to new ids, as pure functions that run on the device.

`sampling` holds the options, `processors` and `stops` apply them, `loop` and `beams` repeat the step, `program`
joins those to the prefill, and `arrays` has the public functions.
"""
