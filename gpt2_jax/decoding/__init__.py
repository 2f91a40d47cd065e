"""From a prompt to new tokens.

On the device: `sampling` holds the options, `rules` and `stops` apply them, `loop` and `beams` repeat the step, and
`arrays` is their checked, public face. On the host: `request` checks a text-level call, `batches` gives it shapes that
seldom change, `engine` runs them, and `text` and `stream` turn ids back into text.
"""
