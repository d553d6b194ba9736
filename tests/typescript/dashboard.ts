// What a dashboard does with the generated types. Each @ts-expect-error must be an error.
import type { ContextSnapshot, SerializedToolCall } from "./context";
import type { JournalRecord } from "./journal";
import type { KnownRunStatus, RunMeta, RunStatus } from "./meta";
import type { StageRecords } from "./stages";
import type { WebhookEvent } from "./webhook";

export const finished: KnownRunStatus[] = ["complete", "error", "cancelled"];
// @ts-expect-error
export const misspelt: RunStatus = "compleet";

export function badge(run: RunMeta): string {
  const wait = run.waiting_on;
  if (run.status !== "waiting_input" || !wait) return run.status.toUpperCase();
  switch (wait.reason) {
    case "children":
    case "fan_out_workers":
      return `${wait.outstanding.toFixed()} to go`;
    case "needs_setup":
      return wait.remedy.trim();
    default:
      return String(wait.reason);
  }
}

export function cost(run: RunMeta): string {
  // @ts-expect-error It may be unknown.
  return run.cost_usd.toFixed(2);
}

export const calls: SerializedToolCall[] = [{}, [1], "text", 1, true, null].map((value) => ({
  id: "c1",
  name: "look",
  arguments: value,
}));

export function toolsUsed(context: ContextSnapshot): string[] {
  return context.regions
    .flatMap((region) => region.entries ?? [])
    .flatMap(({ kind }) => (kind?.type === "AssistantTurn" ? kind.tool_calls : []))
    .map((call) => call.name);
}

export const active = (stages: StageRecords) => stages.find((stage) => stage.status === "active");
export const turns = (record: JournalRecord): number | undefined => record.Progress?.meta.iteration;
export const answer = (event: WebhookEvent): string | undefined => event.final_output?.content;
