// Decides when the page loads. The server shares a machine with training, so there is one load at a time.

const POLL_MILLISECONDS = 2000;
/** A view that is slow to load is refreshed less often. */
const REST_FACTOR = 5;
const LONGEST_REST_MILLISECONDS = 30_000;
/** How long a load may hold up what the user has asked for since. The server works on even if it is dropped. */
const GRACE_MILLISECONDS = 5000;
const LIMIT_MINUTES = 3;

export class Loader {
  #running = null;
  #isOutdated = false;
  #timer = 0;
  #pollAt = null;

  /**
   * `load(signal, isPoll)` draws the page, and `settle(error)` is told how the last one has ended. No answer is
   * wanted once `signal` is aborted.
   */
  constructor(load, settle, isLive) {
    Object.assign(this, { load, settle, isLive });
  }

  /** Whether the running load is of a selection that no longer holds. */
  get isOutdated() {
    return this.#isOutdated;
  }

  /** Whatever is asked for during a load is loaded next. */
  request() {
    if (!this.#running) return this.#run(false);
    const { controller, started, isPoll } = this.#running;
    this.#isOutdated = true;
    setTimeout(() => controller.abort(), isPoll ? 0 : started + GRACE_MILLISECONDS - performance.now());
  }

  async #run(isPoll) {
    clearTimeout(this.#timer);
    const [controller, started] = [new AbortController(), performance.now()];
    this.#running = { controller, started, isPoll };
    this.#isOutdated = false;
    const giveUp = () => controller.abort(new Error(`TensorBoard has not answered for ${LIMIT_MINUTES} minutes. This page keeps trying.`));
    const limit = setTimeout(giveUp, 60_000 * LIMIT_MINUTES);
    const error = await this.load(controller.signal, isPoll).then(() => null, (reason) => controller.signal.reason ?? reason);
    clearTimeout(limit);
    controller.abort(); // if one request has failed, others are still on their way
    this.#running = null;
    // What the user does must not put off the next look at a live run.
    if (isPoll || this.#pollAt === null) {
      const now = performance.now();
      this.#pollAt = now + Math.max(POLL_MILLISECONDS, Math.min(LONGEST_REST_MILLISECONDS, REST_FACTOR * (now - started)));
    }
    if (this.#isOutdated) return this.#run(false);
    this.settle(error);
    if (this.isLive) this.#poll(this.#pollAt - performance.now());
  }

  #poll(delay) {
    // TensorBoard keeps the frame of a tab that the user has left, with no size.
    this.#timer = setTimeout(() => (document.hidden || !document.body.offsetWidth ? this.#poll(500) : this.#run(true)), delay);
  }
}
