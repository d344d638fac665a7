"""The words of the page that a newcomer cannot guess."""

SCHEDULES = {
    "resident": "it holds whole rows in registers, and reads them once.",
    "streamed": "it loops over each row in tiles, and may read it more than once.",
    "split": "several programs share each row, and a later launch joins their parts.",
}
NO_FAULT = "This is not a fault: there is nothing here for a kernel of ours to gain."
NO_DIAMOND = (
    "A diamond is a reduction that is broadcast back over its own input. "
    "“No diamond” is not a fault; only red codes mark a fusion that was missed."
)
TERMS = {
    "diamond": "A reduction that is broadcast back over its own input, as in a softmax or a norm. It can fuse.",
    "no diamond": "A reduction whose result does not come back, such as a loss. It is not a fault.",
    **{name: f"A kind of kernel: {meaning}" for name, meaning in SCHEDULES.items()},
    "graph": "Data flows to the right. Constants and reshapes are left out. Point at a box to light its lines; "
    "click it or press Enter to hold that, and Escape to let go.",
}
