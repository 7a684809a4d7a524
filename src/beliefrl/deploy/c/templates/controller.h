/* An agent exported by beliefrl (MIT licence). C99; it allocates nothing and needs only libm.
 *
 *     static controller_state state;
 *     controller_new_task(&state);
 *     for (;;) {
 *         controller_act(&state, observation, action);
 *         ... apply the action, and wait for the next observation and its reward ...
 *         controller_observe(&state, observation, reward, 0);
 *     }
 *
 * Vectors are flat and in your units, in the order of agent.json. A call that returns an error
 * leaves the state and its outputs as they were.
 */
#ifndef CONTROLLER_H
#define CONTROLLER_H

#ifdef __cplusplus
extern "C" {
#endif

/* The hash of the run's policy. A certificate of this folder has that of its files instead. */
#define CONTROLLER_HASH "$hash"
#define CONTROLLER_OBSERVATIONS $observations
$observation_names#define CONTROLLER_ACTIONS $actions
$action_names#define CONTROLLER_MEMORY $memory
/* 0 if controller_observe ignores its reward, which may then be any value. */
#define CONTROLLER_READS_REWARD $reads_reward
/* The longest trials that it was trained on. Both are 0 for a job that never ends. */
#define CONTROLLER_TRIAL_EPISODES $episodes
#define CONTROLLER_TRIAL_STEPS $steps
/* 0 if the agent has no alarm and no estimate: `beliefrl calibrate` gives its run both. Define it
 * as 0 to leave them out, for every file that includes this one. */
#ifndef CONTROLLER_EVIDENCE
#define CONTROLLER_EVIDENCE $evidence
#elif CONTROLLER_EVIDENCE != 0 && CONTROLLER_EVIDENCE != $evidence
#error "CONTROLLER_EVIDENCE is a size. Define it as 0, or not at all."
#endif

enum {
    CONTROLLER_OK = 0,
    CONTROLLER_NOT_FINITE = 1,   /* an input, or what it led to, is infinite or not a number */
    CONTROLLER_OUT_OF_ORDER = 2, /* after new_task, act and observe must take turns */
    CONTROLLER_OUT_OF_RANGE = 3  /* no value of a discrete entry, no allowed action, or no level */
};

typedef struct {
    int phase;
    long steps_left, episodes_left;
    float memory[CONTROLLER_MEMORY];
    float observation[CONTROLLER_OBSERVATIONS];
    float action[CONTROLLER_ACTIONS];
#if CONTROLLER_EVIDENCE
    float evidence[CONTROLLER_EVIDENCE];
#endif
} controller_state;

/* For callers in other languages. */
unsigned long controller_state_size(void);
/* Start a trial: forget everything. */
void controller_new_task(controller_state *state);
/* Files that disagree on CONTROLLER_EVIDENCE would overrun the state, so they fail to link. */
#if CONTROLLER_EVIDENCE
#define CONTROLLER_START controller_start_with_evidence
#else
#define CONTROLLER_START controller_start_without_evidence
#endif
void CONTROLLER_START(controller_state *state);
#define controller_new_task(state) CONTROLLER_START(state)
int controller_act(controller_state *state, const float *observation, float *action);
/* Between act and observe, if another action was applied than act gave. */
int controller_executed(controller_state *state, const float *action);
/* At an episode's end, give the final observation here and the reset one to the next act. */
int controller_observe(
    controller_state *state, const float *next_observation, float reward, int episode_end);
/* 1 once a trial has gone on for longer than any in training. The agent may then oscillate. */
int controller_past_trial(const controller_state *state);

#if CONTROLLER_EVIDENCE
#define CONTROLLER_PARAMETERS $parameters

/* For a discrete parameter, the likeliest option and the ends of a range of them. Options that
 * are no numbers are given by their index. */
typedef struct {
    float value, low, high;
} controller_interval;

/* Above 1, this trial is unlike the training family. It never falls before new_task, unless the
 * family is continuing or its task changes. */
float controller_surprise(const controller_state *state);
int controller_alarm(const controller_state *state);
/* Writes one interval for each parameter. In the training family, it holds the truth with the
 * chance `level`, such as 0.9. */
int controller_estimate(const controller_state *state, float level, controller_interval *found);
/* Writes one probability for each option of a discrete parameter, in the order of agent.json. */
int controller_probabilities(const controller_state *state, int parameter, float *found);

extern const char *const controller_parameter_names[];
/* 0 for a real parameter. */
extern const int controller_option_counts[];
#endif

#ifdef __cplusplus
}
#endif
#endif
