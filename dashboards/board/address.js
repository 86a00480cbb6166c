// Keeps the selection in the address, after the `#`, under keys that TensorBoard leaves to this plugin.

const TEXTS = ["run", "other", "view", "kind", "stat", "scale", "name", "search", "tag"];
const NUMBERS = ["rank", "step", "first", "last"];

export class Address {
  /** `owner` is the window whose address the user sees. */
  constructor(owner, prefix) {
    Object.assign(this, { owner, prefix });
  }

  read() {
    const given = new URLSearchParams(this.owner.location.hash.slice(1));
    const state = {};
    for (const key of [...TEXTS, ...NUMBERS]) {
      const text = given.get(this.prefix + key);
      if (text && TEXTS.includes(key)) state[key] = text;
      else if (/^\d{1,15}$/.test(text)) state[key] = Number(text);
    }
    return state;
  }

  write(state, isNewPage) {
    const isOurs = (part) => [...TEXTS, ...NUMBERS].some((key) => part.startsWith(`${this.prefix}${key}=`));
    const others = this.owner.location.hash.slice(1).split("&").filter((part) => part && !isOurs(part));
    const ours = Object.entries(state).map(([key, value]) => `${this.prefix}${key}=${encodeURIComponent(value)}`);
    const url = new URL(this.owner.location);
    url.hash = [...others, ...ours].join("&");
    this.owner.history[isNewPage ? "pushState" : "replaceState"](this.owner.history.state, "", url);
  }

  onChange(listener) {
    this.owner.addEventListener("popstate", listener);
  }
}
