package main

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"gotest.tools/v3/assert"
	is "gotest.tools/v3/assert/cmp"

	"github.com/unionkit/unionkit/examples/internal/sandbox"
	"github.com/unionkit/unionkit/internal/testenv"
)

func TestMain(m *testing.M) {
	if strings.HasPrefix(os.Args[0], "sandbox ") {
		main()
	}
	testenv.Main(m)
}

// A user works in one project.
type user struct {
	testing.TB
	project, store string
	name           string
}

func newUser(t testing.TB) user {
	testenv.NeedKernel(t, testenv.UserXattr)
	dir := testenv.TempDir(t)
	u := user{TB: t, project: dir + "/project", store: dir + "/state/sandbox", name: "default"}
	assert.NilError(t, os.Mkdir(u.project, 0o755))
	u.shell("mkdir .git src; echo old >src/kept; echo old >src/edited; echo old >deleted")
	got := u.try("changes")
	if strings.Contains(got.stderr, sandbox.ErrNoNamespace.Error()) {
		testenv.Skip(t, "userns", got.stderr)
	}
	t.Cleanup(func() {
		u.sandbox("discard")
		left, err := os.ReadDir(u.store)
		assert.Check(t, err)
		assert.Check(t, is.Len(left, 0), "the store is not empty")
	})
	return u
}

func asRootAndAsUser(t *testing.T, test func(*testing.T, user)) {
	t.Run("root", func(t *testing.T) {
		testenv.NeedRoot(t)
		test(t, newUser(t))
	})
	t.Run("user", func(t *testing.T) {
		if testenv.Unprivileged(t) {
			test(t, newUser(t))
		}
	})
}

// shell runs a script in the project itself.
func (u user) shell(script string) string {
	u.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = u.project
	out, err := cmd.CombinedOutput()
	assert.NilError(u, err, string(out))
	return string(out)
}

func (u user) command(args ...string) *exec.Cmd {
	cmd := sandbox.Self("sandbox (test)", append([]string{"-name", u.name}, args...)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.Dir = nil, nil, nil, u.project
	cmd.Env = append(cmd.Environ(), "XDG_STATE_HOME="+filepath.Dir(u.store), "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd
}

type outcome struct {
	stdout, stderr string
	status         int
}

func (u user) try(args ...string) outcome {
	u.Helper()
	var stdout, stderr bytes.Buffer
	cmd := u.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	assert.Assert(u, cmd.ProcessState != nil, err)
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (u user) sandbox(args ...string) string {
	u.Helper()
	got := u.try(args...)
	assert.Equal(u, got.status, 0, "%q: %s", args, got.stderr)
	return got.stdout
}

func (u user) run(script string) string {
	u.Helper()
	return u.sandbox("run", "--", "sh", "-ec", script)
}

func (u user) expectRefusal(want string, args ...string) {
	u.Helper()
	got := u.try(args...)
	assert.Equal(u, got.status, sandbox.StatusFailure, got.stderr)
	assert.Assert(u, is.Contains(got.stderr, want))
}

const listing = `find . -mindepth 1 -printf '%p %y %m\n' | sort; cat src/*`

func TestRunUndoAndPromote(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T, u user) {
		original := u.shell(listing)
		u.run("echo new >src/edited; rm deleted; : >>src/kept; mkdir out; : >out/.wh.odd; : >out/locked; chmod 0 out/locked")
		afterOne := u.run(listing)
		u.run("rm -r src; mkdir src; echo new >src/other")
		assert.Equal(t, u.run("ls src"), "other\n")
		u.sandbox("undo") // the runs that only read have left no snapshot
		assert.Equal(t, u.run(listing), afterOne)
		assert.Equal(t, u.shell(listing), original)

		const changes = "deleted   deleted\nadded     out\nadded     out/.wh.odd\nadded     out/locked\nmodified  src/edited\n"
		assert.Equal(t, u.sandbox("changes"), changes)
		assert.Equal(t, u.sandbox("promote"), changes)
		assert.Equal(t, u.shell(listing), afterOne)
		u.expectRefusal("nothing to undo", "undo")

		u.run("rm -r src out")
		u.sandbox("discard")
		assert.Equal(t, u.run(listing), afterOne)
	})
}

func TestCommandRunsAsItWouldOutside(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T, u user) {
		const whoAndWhere = "id -u; id -g; pwd; umask; stat -c '%u %a' . kept; grep CapEff /proc/self/status"
		inSubdirectory := u
		inSubdirectory.project += "/src"
		assert.Equal(t, inSubdirectory.run(whoAndWhere), inSubdirectory.shell(whoAndWhere))
		inSubdirectory.run("rm ../deleted; sleep 1000 &") // which would keep the output open
		assert.Equal(t, u.sandbox("changes"), "deleted   deleted\n")

		assert.Equal(t, u.try("run", "sh", "-c", "exit 7").status, 7)
		assert.Equal(t, u.try("run", "no-such-program").status, sandbox.StatusNotFound)
	})
}

func TestUsersOwnEditsSurvive(t *testing.T) {
	asRootAndAsUser(t, func(t *testing.T, u user) {
		u.run("echo theirs >src/edited; rm deleted")
		u.shell("echo mine >src/edited; echo mine >src/kept")
		u.expectRefusal(`also changed "src/edited"`, "promote")
		assert.Equal(t, u.shell("cat src/edited deleted"), "mine\nold\n")
		assert.Equal(t, u.run("cat src/edited src/kept"), "theirs\nmine\n")
		u.sandbox("promote", "-force")
		assert.Equal(t, u.shell("cat src/*; ls"), "theirs\nmine\nsrc\n")
	})
}

func TestHalfDonePromoteCannotBeDiscarded(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "chattr")
	u := newUser(t)
	u.run("echo theirs >src/edited; rm deleted")
	u.shell("chattr +i src")
	got := u.try("promote")
	u.shell("chattr -i src; test ! -e deleted; echo mine >src/edited")
	assert.Assert(u, is.Contains(got.stderr, "will try again"))
	u.expectRefusal("partly promoted", "discard")
	u.sandbox("promote", "-force")
	assert.Equal(u, u.shell("cat src/edited; ls -A"), "theirs\n.git\nsrc\n")
}

func TestMistakesAreExplained(t *testing.T) {
	u := newUser(t)
	u.expectRefusal("inside the project", "changes", "-project", filepath.Dir(u.project))
	u.expectRefusal("no such file", "changes", "-project", "absent")
	for _, args := range [][]string{{}, {"walk"}, {"run"}, {"undo", "2"}, {"changes", "-name", "../x"}} {
		assert.Equal(t, u.try(args...).status, sandbox.StatusUsage, args)
	}
	assert.Assert(t, is.Contains(u.try("run", "-h").stderr, "no security boundary"))
	assert.Equal(t, u.run("echo $"+projectVariable), u.project+"\n")
	t.Run("nested", func(t *testing.T) {
		t.Setenv(projectVariable, u.project)
		u.expectRefusal("already", "changes")
	})
}

func TestOldRunsAreMerged(t *testing.T) {
	u := newUser(t)
	const runs = unmerged + 6
	for i := 1; i <= runs; i++ {
		u.run(fmt.Sprintf("echo %d >>log; rm -rf deleted dir; mkdir dir; : >dir/%[1]d", i))
	}
	layers, err := filepath.Glob(u.store + "/*" + snapshotsDir + "/*")
	assert.NilError(t, err)
	assert.Equal(t, len(layers), unmerged+bits.OnesCount(runs-unmerged))
	for range unmerged {
		u.sandbox("undo")
	}
	u.expectRefusal("runs 5 to 6 have been merged", "undo")
	u.sandbox("undo", "-force")
	u.sandbox("promote")
	assert.Equal(t, u.shell("cat log; ls . dir"), "1\n2\n3\n4\n.:\ndir\nlog\nsrc\n\ndir:\n4\n")
}

// start starts the program and returns once it has written a line that contains want.
func (u user) start(want string, args ...string) *exec.Cmd {
	u.Helper()
	cmd := u.command(args...)
	output, err := cmd.StdoutPipe()
	assert.NilError(u, err)
	cmd.Stderr = cmd.Stdout
	assert.NilError(u, cmd.Start())
	line, err := bufio.NewReader(output).ReadString('\n')
	assert.NilError(u, err)
	assert.Assert(u, is.Contains(line, want))
	return cmd
}

func killAll(cmd *exec.Cmd) {
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // they may have ended
	_ = cmd.Wait()
}

// findChild returns the only child of a process.
func findChild(t *testing.T, pid string) string {
	lists, err := filepath.Glob("/proc/" + pid + "/task/*/children")
	assert.NilError(t, err)
	var children []byte
	for _, list := range lists {
		text, _ := os.ReadFile(list) // the thread may have ended
		children = append(children, text...)
	}
	assert.Assert(t, len(strings.Fields(string(children))) == 1, string(children))
	return strings.TrimSpace(string(children))
}

func TestCommandsWaitForARunAndForItsLastWrite(t *testing.T) {
	testenv.NeedRoot(t)
	u := newUser(t)
	first := u.start("ready", "run", "--", "sh", "-c", "echo early >log; echo ready; sleep 1000")
	killAll(u.start("waiting for another command", "undo"))
	other := u
	other.name = "other"
	assert.Equal(t, other.run("ls"), "deleted\nsrc\n")

	// This stands for a process that is slow to die.
	process1 := findChild(t, findChild(t, fmt.Sprint(first.Process.Pid)))
	straggler, err := os.OpenFile("/proc/"+process1+"/cwd/log", os.O_WRONLY|os.O_APPEND, 0)
	assert.NilError(t, err)
	killAll(first)
	promote := u.start("waiting for", "promote")
	_, err = straggler.WriteString("late\n")
	assert.NilError(t, err)
	assert.NilError(t, straggler.Close())
	assert.NilError(t, promote.Wait())
	assert.Equal(t, u.shell("cat log"), "early\nlate\n")
}

// Several sandboxes of one project each append to a log of their own, while their
// commands are killed at random. UNIONKIT_KILLS says how often, for each.
func TestStormOfKills(t *testing.T) {
	kills, err := strconv.Atoi(cmp.Or(os.Getenv("UNIONKIT_KILLS"), "8"))
	assert.NilError(t, err)
	asRootAndAsUser(t, func(t *testing.T, u user) {
		const sandboxes = 3
		var logs [sandboxes]string
		t.Run("storm", func(t *testing.T) {
			for i := range logs {
				t.Run(fmt.Sprint(i), func(t *testing.T) {
					t.Parallel()
					u := user{TB: t, project: u.project, store: u.store, name: fmt.Sprint("log", i)}
					logs[i] = u.storm(rand.New(rand.NewPCG(uint64(kills), uint64(i))), kills, i == 0)
				})
			}
		})
		for i, want := range logs {
			assert.Equal(t, u.shell(fmt.Sprint("cat log", i)), want)
		}
		assert.Equal(t, u.shell("LC_ALL=C ls -A"), ".git\ndeleted\nlog0\nlog1\nlog2\nsrc\n")
	})
}

// storm checks that each killed command has happened wholly or not at all. It returns the
// log, which it has promoted. A deep one keeps enough snapshots for runs to merge them.
func (u user) storm(random *rand.Rand, kills int, deep bool) (log string) {
	u.shell(": >" + u.name)
	for i := 0; deep && i <= unmerged; i++ {
		u.run("echo first >>" + u.name)
		log += "first\n"
	}
	usual := 50 * time.Millisecond
	for i := range kills {
		line := fmt.Sprintln(i)
		args, ifDone := []string{"run", "sh", "-c", fmt.Sprintf("echo %d >>%s", i, u.name)}, log+line
		switch choice := random.IntN(8); {
		case choice == 0:
			args, ifDone = []string{"undo"}, log[:strings.LastIndex(strings.TrimSuffix(log, "\n"), "\n")+1]
		case choice < 3 && !deep:
			args, ifDone = []string{"promote"}, log
		}
		cmd := u.command(args...)
		assert.NilError(u, cmd.Start())
		time.Sleep(time.Duration(random.Int64N(int64(usual) * 3 / 2)))
		if random.IntN(4) == 0 {
			_ = cmd.Process.Kill() // the others then get a signal that they can catch
		} else {
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		}
		succeeded := cmd.Wait() == nil

		start := time.Now()
		shown := u.run("cat " + u.name)
		usual = min(time.Since(start), time.Second)       // so that the kills keep landing within commands
		mayBeUnchanged := !succeeded || args[0] == "undo" // of a run that was killed after its copy-up
		assert.Assert(u, shown == ifDone || shown == log && mayBeUnchanged, "%q turned %q into %q", args, log, shown)
		assert.Assert(u, strings.HasPrefix(shown, u.shell("cat "+u.name)), "the project is ahead of the sandbox")
		log = shown
	}
	u.sandbox("promote")
	return log
}

// BenchmarkStart reports the time until a command runs, after few runs and after many.
func BenchmarkStart(b *testing.B) {
	u, runs := newUser(b), 0
	for _, earlier := range []int{10, 1000} {
		for ; runs < earlier; runs++ {
			u.run(fmt.Sprintf("echo new >src/edited; echo new >src/%d", runs))
		}
		b.Run(fmt.Sprint("after ", earlier), func(b *testing.B) {
			for b.Loop() {
				cmd := u.start("ready", "run", "echo", "ready")
				b.StopTimer()
				assert.NilError(b, cmd.Wait())
				b.StartTimer()
			}
		})
	}
}
