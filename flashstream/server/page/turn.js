// One turn on the page: the user's message, and the selected answer with its progress and metrics.
import { getSelectedAnswer, getVersions, isStreaming } from "./chats.js";
import { copyText } from "./clipboard.js";
import { cloneTemplate, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const STATUS_LABELS = {
  length: "cut off at the token limit",
  stopped: "stopped",
  streaming: "interrupted",
  failed: "failed",
  rejected: "rejected, and left out of later prompts",
};

function formatMetrics({ timings, status }) {
  const metrics = timings?.predicted_per_second
    ? [
        `${timings.predicted_per_second.toFixed(1)} tok/s`,
        `${(100 * timings.hit_rate).toFixed(0)}% cache hits`,
        `${(timings.read_bytes_per_token / 1e6).toFixed(1)} MB a token`,
      ]
    : [];
  return [...metrics, STATUS_LABELS[status]].filter(Boolean).join(" · ");
}

function formatContextNotice(droppedTurnCount) {
  const turns = droppedTurnCount === 1 ? "turn" : `${droppedTurnCount.toLocaleString()} turns`;
  return `The context is full, so the model no longer sees the first ${turns}. Nothing is deleted from this chat.`;
}

export class TurnView {
  element = cloneTemplate("turn");
  #reasoningView = new MarkdownView(this.#find(".reasoning > div"));
  #contentView = new MarkdownView(this.#find(".content"));
  #turn;
  #answer;
  #renderKey;

  constructor({ onRetry, onSelect }) {
    // The second click of a double-click has `detail` 2.
    this.#find(".retry").onclick = (event) => event.detail < 2 && onRetry();
    this.#find(".version").onclick = () => {
      const versions = getVersions(this.#turn);
      onSelect(versions[(versions.indexOf(this.#answer) + 1) % versions.length].id);
    };
    this.element.onclick = ({ target }) => {
      if (!target.matches(".copy")) return;
      copyText(target.closest(".code-block")?.querySelector("code").textContent ?? this.#answer.content, target);
    };
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }

  #renderProgress({ processed, total }) {
    const label = processed
      ? `Reading the prompt: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`
      : `Waiting to read ${total.toLocaleString()} tokens`;
    setText(this.#find(".progress span"), label);
    if (processed) this.#find("progress").value = processed / total;
    else this.#find("progress").removeAttribute("value");
  }

  // `previousDroppedCount` is the `droppedTurnCount` that an earlier turn's notice has reported.
  render(turn, { canRetry, previousDroppedCount }) {
    const answer = getSelectedAnswer(turn);
    const { content, reasoning = "", progress, droppedTurnCount = 0 } = answer;
    const isBusy = isStreaming(answer);
    const versions = getVersions(turn);
    this.#turn = turn;
    this.#answer = answer;
    const renderKey = [answer.id, answer.status, content.length, reasoning.length, progress?.processed];
    renderKey.push(droppedTurnCount, previousDroppedCount, isBusy, canRetry, versions.length);
    if (renderKey.join() === this.#renderKey) return;
    this.#renderKey = renderKey.join();

    setText(this.#find(".user"), turn.content);
    const notice = droppedTurnCount > previousDroppedCount ? formatContextNotice(droppedTurnCount) : "";
    setText(this.#find(".notice"), notice);
    this.#find(".assistant").ariaBusy = String(isBusy);
    this.#find(".progress").hidden = !isBusy || !progress || Boolean(content || reasoning);
    if (progress) this.#renderProgress(progress);
    this.#find(".reasoning").hidden = !reasoning;
    setText(this.#find(".reasoning summary"), isBusy && !content ? "Reasoning…" : "Reasoning");
    this.#reasoningView.setText(reasoning);
    this.#contentView.setText(content);
    this.#find("footer").hidden = isBusy;
    setText(this.#find(".metrics"), isBusy ? "" : formatMetrics(answer));
    this.#find(".retry").hidden = !canRetry;
    this.#find("footer .copy").hidden = !content;
    this.#find(".version").hidden = versions.length < 2;
    setText(this.#find(".version"), `Version ${versions.indexOf(answer) + 1} of ${versions.length}`);
  }
}
