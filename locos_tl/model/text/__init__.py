"""From text to tokens and back: prompts, chat templates and replies."""
