"""The metrics by which an iteration reports NaN or infinity, and what each one means."""

# A fault can cause those after it, so the first whose metric is not 0 is the one to report.
FAULT_MESSAGES = {
    "broken_observations": "env.observe returned NaN or infinity",
    "broken_searches": (
        "the search met NaN or infinity, from the env's rewards or from a network that has diverged"
    ),
    "broken_rewards": "env.step returned a reward or a discount that is NaN or infinite",
    "broken_losses": (
        "the custom loss or its gradient is NaN or infinite, although the env's outputs are "
        "finite; check that function and its targets, or lower the learning rate"
    ),
}
