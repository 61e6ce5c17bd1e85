"""The parts of scripts/guest and scripts/with-bcc. They run under the distribution's Python, with no other package."""
