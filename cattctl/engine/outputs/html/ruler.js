// What both of a slide's viewers use: the one in the stored report, and the one that the service puts in its place.

const LONGEST_RULER = 140; // pixels of the screen

const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

// Draw the longest ruler of a round length that fits.
function drawRuler(micronsInAPixel) {
  const longest = LONGEST_RULER * micronsInAPixel;
  const power = 10 ** Math.floor(Math.log10(longest));
  const microns = [5, 2, 1].map((step) => step * power).find((length) => length <= longest);
  const ruler = one("#ruler");
  ruler.style.width = `${microns / micronsInAPixel}px`;
  ruler.textContent = microns < 1000 ? `${microns} µm` : `${microns / 1000} mm`;
}

// Open the close-up of a gallery's tile, if it has one.
function enlarge(button) {
  const closeUp = button.querySelector("img");
  if (closeUp) {
    one("dialog img").src = closeUp.src;
    one("dialog").showModal();
  }
}

one("dialog button").onclick = () => one("dialog").close();

