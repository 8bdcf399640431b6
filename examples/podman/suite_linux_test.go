package podman

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	graphdriver "go.podman.io/storage/drivers"
	"go.podman.io/storage/drivers/graphtest"
	_ "go.podman.io/storage/drivers/overlay" // the stock driver
	"go.podman.io/storage/pkg/reexec"
	"gotest.tools/v3/assert"

	"github.com/unionkit/unionkit/examples/internal/storetest"
	"github.com/unionkit/unionkit/internal/testenv"
)

const stock = stockName

// rootlessEnv names the driver whose suite a child process is to run.
const rootlessEnv = "UNIONKIT_TEST_ROOTLESS_DRIVER"

func TestMain(m *testing.M) {
	os.Setenv("CONTAINERS_STORAGE_CONF", os.DevNull) // and not this machine's
	switch {
	case reexec.Init(): // the stock driver unpacks in a copy of the program
	case os.Getenv(rootlessEnv) != "":
		m.Run()
	default:
		testenv.Main(m)
	}
}

func TestGraphSuite(t *testing.T) {
	driver := os.Getenv(rootlessEnv)
	if driver != "" {
		runSuite(t, driver, 20)
		return
	}
	t.Setenv("TMPDIR", storetest.TempDir(t))
	depth := 500
	if testing.Short() {
		depth = 20
	}
	runSuite(t, Name, depth)
}

func fuseOption(t *testing.T) string {
	testenv.NeedRoot(t)
	return "mount_program=" + testenv.NeedProgram(t, "fuse-overlayfs")
}

func TestGraphSuiteOnFUSE(t *testing.T) {
	option := fuseOption(t)
	t.Setenv("TMPDIR", storetest.TempDir(t))
	runSuite(t, Name, 128, option)
}

const suiteSize = 9

func runSuite(t *testing.T, name string, depth int, options ...string) {
	// The suite would skip by itself, unaccounted for.
	d, err := graphdriver.GetDriver(name, graphdriver.Options{Root: t.TempDir(), RunRoot: t.TempDir(), DriverOptions: options})
	assert.NilError(t, err)
	assert.NilError(t, d.Cleanup())

	t.Run("CreateEmpty", func(t *testing.T) { graphtest.DriverTestCreateEmpty(t, name, options...) })
	t.Run("CreateBase", func(t *testing.T) { graphtest.DriverTestCreateBase(t, name, options...) })
	t.Run("CreateSnap", func(t *testing.T) { graphtest.DriverTestCreateSnap(t, name, options...) })
	t.Run("CreateFromTemplate", func(t *testing.T) { graphtest.DriverTestCreateFromTemplate(t, name, options...) })
	t.Run("DeepLayerRead", func(t *testing.T) { graphtest.DriverTestDeepLayerRead(t, depth, name, options...) })
	t.Run("DiffApply", func(t *testing.T) { graphtest.DriverTestDiffApply(t, 10, name, options...) })
	t.Run("Changes", func(t *testing.T) { graphtest.DriverTestChanges(t, name, options...) })
	t.Run("Echo", func(t *testing.T) { graphtest.DriverTestEcho(t, name, options...) })
	t.Run("ListLayers", func(t *testing.T) { graphtest.DriverTestListLayers(t, name, options...) })
}

// Rootless, the kernel clears the setuid bit of a file that the suite writes, whatever
// the driver. So ours may fail the checks that podman's own driver fails, and no others.
func TestGraphSuiteRootless(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedKernel(t, testenv.UserXattr)
	stockFailures := rootlessFailures(t, stock)
	ourFailures := rootlessFailures(t, Name)
	t.Logf("failed checks of the stock driver: %v; of ours: %v", stockFailures, ourFailures)
	for check, count := range ourFailures {
		assert.Check(t, count <= stockFailures[check], "only ours fails %s", check)
	}
}

var (
	testStart   = regexp.MustCompile(`^=== (?:RUN|NAME) +TestGraphSuite/(\w+)`)
	testEnd     = regexp.MustCompile(`--- (?:PASS|FAIL): TestGraphSuite/`)
	failedCheck = regexp.MustCompile(`^ +((?:graphtest|testutil)\w*\.go:\d+):`)
)

// rootlessFailures runs the suite as rootless podman runs: as an ordinary user who is
// root of a user namespace with many ids. It counts the failures of each check.
func rootlessFailures(t *testing.T, driver string) map[string]int {
	const user = 200000
	dir := storetest.TempDir(t)
	assert.NilError(t, os.Chown(dir, user, user))
	ids := []syscall.SysProcIDMap{{HostID: user, Size: 65536}}
	cmd := exec.Command("/proc/self/exe", "-test.v", "-test.run=^TestGraphSuite$")
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), rootlessEnv+"="+driver, "TMPDIR="+dir, "_CONTAINERS_USERNS_CONFIGURED=done", "_CONTAINERS_ROOTLESS_UID=200000")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER, Unshareflags: syscall.CLONE_NEWNS,
		UidMappings: ids, GidMappings: ids, GidMappingsEnableSetgroups: true, Credential: &syscall.Credential{},
	}
	out, err := cmd.CombinedOutput()
	assert.Equal(t, len(testEnd.FindAll(out, -1)), suiteSize, "%s: %v\n%s", driver, err, out)

	failures := map[string]int{}
	test := ""
	for line := range strings.Lines(string(out)) {
		switch {
		case testStart.MatchString(line):
			test = testStart.FindStringSubmatch(line)[1]
		case failedCheck.MatchString(line):
			failures[test+" "+failedCheck.FindStringSubmatch(line)[1]]++
		case strings.Contains(line, "--- FAIL: TestGraphSuite/"):
			failures[strings.Fields(line)[2]]++
		}
	}
	return failures
}
