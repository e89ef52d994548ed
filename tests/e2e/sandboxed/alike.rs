//! What holds for a native pod, and is seen only from outside it, holds for each kind.

use super::on_each_kind;
use crate::prelude::*;
use crate::reliability::points::{Fault, inject_everywhere};
use crate::{chaos, containers, exec, logs, recovery, streaming};

/// The steps in which the kinds differ. `make sandboxed` tries every step.
const OWN_STEPS: &str = "sandbox|end the shim|start the container|kill the|change the limits";

on_each_kind! {
    status_follows_a_container = containers::status_follows_a_container_and_echoes_its_request,
    events_tell_a_pods_whole_life = containers::events_tell_a_pods_whole_life,
    the_log_has_its_format = logs::records_have_the_format_that_the_kubelet_reads,
    the_log_is_whole_at_the_exit =
        logs::all_output_is_in_the_log_when_the_exit_shows_even_across_rotations,
    a_timeout_kills_the_whole_command = exec::a_timeout_or_a_caller_that_leaves_kills_the_whole_command,
    a_commands_child_lives_on = exec::a_child_left_in_the_background_can_write_on_even_without_the_daemon,
    exec_passes_its_streams = streaming::exec_passes_input_its_end_both_outputs_and_the_code,
    a_terminal_is_resized = streaming::a_terminal_is_sized_resized_and_hung_up,
    clients_attach_and_leave = streaming::several_clients_attach_and_leave_without_ending_the_input,
    stdin_once_ends_the_input =
        streaming::with_stdin_once_the_first_client_ends_the_input_and_gets_the_rest,
    port_forward_stays_in_the_pod =
        streaming::port_forward_finds_a_server_on_ipv6_and_never_one_of_the_host,
    statuses_survive_a_crash =
        recovery::every_status_is_the_same_after_a_crash_and_every_container_still_obeys,
    a_torn_record_costs_one_pod = recovery::a_torn_record_costs_one_pod_and_leaks_nothing,
    nothing_leaks_when_the_daemon_is_killed =
        chaos::nothing_leaks_and_no_line_is_lost_whenever_the_daemon_is_killed,
    nothing_leaks_when_callers_give_up = chaos::nothing_leaks_whenever_callers_give_up,
    the_daemon_can_crash_at_each_step = || inject(Fault::Crash),
    each_step_can_fail = || inject(Fault::Fail),
    each_step_can_stall = || inject(Fault::Stall),
}

fn inject(fault: Fault) {
    story(async |node| inject_everywhere(node, fault, OWN_STEPS).await);
}
