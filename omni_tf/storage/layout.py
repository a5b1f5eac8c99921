"""The names of the files and directories in a run directory."""

RUN_FILE = "run.json"
SCHEDULES_FILE = "schedules.json"
OPTIONS_FILE = ".flags.json"
RANKING_FILE = "ranking.json"
PENDING_KEY_FILE = ".pending.json"  # the key of the command that is replacing all models
ANY_COMMAND_KEY = "any"  # lets any command on the same data resume the replacement

PSEUDO_LABELS = "pseudo_labels"  # in a run, the label stores; in a student, a link to its store
FOLDS_DIRECTORY = ".folds"  # holds a nested run for each fold of cross-validation
ARCHIVE_DIRECTORY = "previous"  # a run with the models that a retraining did not replace
REPLACEMENT_DIRECTORY = ".replacement"  # where --overwrite trains

SPEC_FILE = "config.json"
NETWORK_FILE = "model.keras"
OVERWRITE_MARKER = ".fresh"  # marks a model that an unfinished --overwrite command has created

# The glob patterns of a finished model's files, whose digests its manifest records.
FINAL_FILES = (
    SPEC_FILE,
    NETWORK_FILE,
    "device.json",
    "history.csv",
    "history.json",
    "seen.npy",
    "score.json",
    "selection.json",
    "confidence.json",
    "confidence.png",
    "samples/samples.json",
    "samples/most-?.jpg",
    "samples/least-?.jpg",
)
# The glob patterns of everything that omni-tf writes into a model directory and a label store.
MODEL_FILES = (
    *FINAL_FILES,
    "checkpoints/step-*.npz",
    "checkpoints/best.keras",
    "tensorboard/events.*",
    PSEUDO_LABELS,
)
LABEL_FILES = ("*.png", "*.json")

COLLAPSED_KEY = "collapsed"  # in the last row of the history of a student that was stopped
