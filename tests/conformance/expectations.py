"""The cells that do not simply hold. Each table is `{row: {reason: columns}}`."""

AS_BY_HAND = ['train', 'accumulate', 'two_ranks', 'device']
RESUMES_INSIDE_AN_EPOCH = ['sigterm_in_step', 'sigkill', 'second_resume', 'sigkill_on_two_ranks']
RESUMES_BETWEEN_EPOCHS = ['sigterm_in_validation', 'epoch_end']
RESUMES = [*RESUMES_INSIDE_AN_EPOCH, *RESUMES_BETWEEN_EPOCHS]


def _by_cell(table):
    return {
        (row, column): reason
        for row, reasons in table.items()
        for reason, columns in reasons.items()
        for column in columns
    }


# These are not run.
CANNOT_BE_DONE = _by_cell(
    {
        'random_transforms_in_workers': {
            'so that they can resume, workers are seeded for each batch, unlike in a loop': (
                AS_BY_HAND
            ),
        },
        'stream_beside_dropout': {
            'so that it can be read again, the stream gets other random numbers than in a loop': (
                AS_BY_HAND
            ),
        },
        **dict.fromkeys(
            ('mosaic_streaming', 'mosaic_streaming_in_workers'),
            {'it ignores the state of an epoch that it has begun before': ['going_back']},
        ),
    }
)

# The Runner must raise an InputError or a RunError before its first update.
REFUSED = _by_cell(
    {
        'lbfgs': {'LBFGS evaluates one batch many times in an update': ['accumulate']},
        'stream_with_state': {
            'each rank would train on the whole stream': ['two_ranks', 'sigkill_on_two_ranks']
        },
    }
)

# Strict expected failures: a cell that begins to hold fails until it is taken out of here.
FAILS_TODAY = _by_cell({})
