// Looks after the buttons of one view, as only the page knows where they are and which has the
// focus. `this` is an element inside the view. Without scripts the buttons work all the same.
const view = this.closest(".nbcancel-panel, .nbcancel-auto");
if (!view || view.isWatched) return;
view.isWatched = true;
view.tabIndex = -1;

const SETTLING_MILLISECONDS = 500;
const IDLE_MILLISECONDS = 200;
const cell = view.closest(".jp-Cell");
const buttons = view.getElementsByClassName("jupyter-button");
// ipywidgets makes a button's element anew whenever one before it comes or goes.
const idOf = (button) => [...button.classList].find((name) => name.startsWith("nbcancel-id-"));
let places = new Map();
let focused = null;

// A button that has just come or moved takes no click, which was meant for what was there before.
function guardClicks() {
  let scrolled = 0;
  for (let parent = view; parent; parent = parent.parentElement) scrolled += parent.scrollTop;
  const now = performance.now();
  const before = places;
  places = new Map();
  for (const button of buttons) {
    const { top, left, height } = button.getBoundingClientRect();
    if (!height) continue;
    const place = before.get(idOf(button)) ?? { top, scrolled, since: now };
    // On the screen and in the page alike: scrolling is the user's own doing.
    const shift = top - place.top;
    const moved = Math.min(Math.abs(shift), Math.abs(shift + scrolled - place.scrolled));
    // One printed line above the panel only nudges it, unless that is onto another's place.
    const wasThere = (other) =>
      other !== place && other.left === left && Math.abs(other.top - top) < height;
    const hasMoved = moved >= height || (moved > 2 && [...before.values()].some(wasThere));
    const since = hasMoved ? now : place.since;
    places.set(idOf(button), { top, left, scrolled, since });
    button.classList.toggle("nbcancel-settling", now - since < SETTLING_MILLISECONDS);
  }
}

// The focus returns to its button, or else waits nearby. No other button gets it, nor its next key.
function keepFocus() {
  const active = document.activeElement;
  if (active !== view && active !== document.body) {
    focused = view.contains(active) ? active : null;
  } else if (active === view || focused) {
    const wasTaken = !focused?.offsetParent || focused.disabled || active === view;
    const same = [...buttons].find((button) => focused && idOf(button) === idOf(focused));
    const next = same?.offsetParent && !same.disabled ? same : view.offsetParent ? view : cell;
    if (wasTaken) next?.focus({ preventScroll: true });
    else focused = null;
  }
}

function look() {
  guardClicks();
  keepFocus();
  if (!view.isConnected) view.isWatched = false;
  else if (view.matches(":hover, :has(:focus-visible)")) requestAnimationFrame(look);
  else setTimeout(look, IDLE_MILLISECONDS);
}

// These come between frames too.
view.onpointerover = guardClicks;
view.onpointerdown = () => { focused = null; guardClicks(); };
view.addEventListener("focusin", keepFocus);
look();
