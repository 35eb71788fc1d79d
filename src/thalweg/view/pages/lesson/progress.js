// The learner's progress. The browser's storage holds the one true copy, which tabs share.

const STORAGE_KEY = "thalweg.lesson.1";

const fresh = () => ({
  guess: null,
  stepped: 0,
  answers: QUESTIONS.map(() => ({ typed: "", attempts: 0, isRight: false })),
  runs: [],
  revealed: [],
  takeaway: byId("takeaway").defaultValue,
});

let progress = fresh();
/** Once a browser has refused, this tab has the only copy of its work. */
let isKept = true;

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    isKept = false;
    byId("unkept").hidden = false;
  }
}

/** Storage may be readable and refuse writing. The learner should hear of that before working. */
function tryStorage() {
  withStorage((storage) => {
    storage.setItem(`${STORAGE_KEY}.trial`, "1");
    storage.removeItem(`${STORAGE_KEY}.trial`);
  });
}

function recall() {
  const text = withStorage((storage) => storage.getItem(STORAGE_KEY));
  if (!isKept) return;
  try {
    progress = { ...fresh(), ...JSON.parse(text) };
  } catch {
    progress = fresh();
  }
}

/** The change applies to the latest progress, and not to what this tab last saw. */
function amend(change) {
  recall();
  change();
  if (isKept) withStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(progress)));
}

const differentRuns = () => [...new Map(progress.runs.map((choice) => [identity(choice), choice])).values()];
